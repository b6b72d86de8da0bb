// The dialog in which classes are renamed, merged and removed.

import { counted, fill, make, openDialog } from "./dom.js";
import { spelledLabel, splitLabel } from "./names.js";

/** @import { Work } from "./work.js" */

/** @param {Work} work */
export function editClasses(work) {
  const list = make("div", { className: "class-editor" });

  function draw() {
    fill(list, ...work.classes.map(classLine));
  }

  /** @param {string} name */
  function classLine(name) {
    const count = work.rowsByClass.get(name)?.length ?? 0;
    // Rows that the page does not hold would keep the old name.
    const disabled = !work.corpus.hasAllKnown && work.corpus.summary.classes.includes(name);
    const box = make("input", { value: name, dir: "auto", ariaLabel: `Name of ${name}`, disabled });
    const remove = () => {
      work.removeClass(name);
    };
    /** @param {SubmitEvent} event */
    const rename = (event) => {
      event.preventDefault();
      const others = work.classes.filter((other) => other !== name);
      const [newName, ...more] = splitLabel(spelledLabel(box.value, others));
      if (newName && newName !== name && !more.length) work.renameClass(name, newName);
      else box.value = name;
    };
    return make(
      "form",
      { onsubmit: rename },
      box,
      make("button", { disabled }, "Rename"),
      count
        ? make("span", { className: "soft" }, counted(count, "row"))
        : make("button", { type: "button", disabled, onclick: remove }, "Remove"),
    );
  }

  draw();
  const hint = "Give a class another's name to merge the two. Ctrl+Z undoes it afterwards.";
  const dialog = openDialog("Edit classes", make("p", { className: "soft" }, hint), list);
  work.addEventListener("change", draw);
  dialog.addEventListener("close", () => work.removeEventListener("change", draw));
  return dialog;
}
