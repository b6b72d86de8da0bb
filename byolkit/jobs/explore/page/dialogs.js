// The dialogs of the Explore view: one row at full size, and a label for many rows.

import { counted, fill, isolated, isTextBox, make, number, openDialog, toast } from "./dom.js";
import { describeLabel } from "./names.js";
import { Picker } from "./picker.js";
import { clusterTitle, rowFacts, rowInFull } from "./rows.js";
import { suggestionFor } from "./suggestions.js";

/** @import { Row } from "./data.js" */
/** @import { Work } from "./work.js" */

/**
 * Shows one row of a list. The arrow keys go through the others.
 * @param {Work} work
 * @param {{rows: Row[], pattern?: RegExp}} list
 * @param {number} start
 * @param {(cluster: number) => void} openCluster
 */
export function openRow(work, { rows, pattern }, start, openCluster) {
  let position = start;
  const card = make("div", { className: "card", tabIndex: 0, ariaLive: "polite" });
  const place = make("span", { className: "soft" });
  const back = make("button", { onclick: () => move(-1) }, "Previous");
  const next = make("button", { onclick: () => move(1) }, "Next");
  const checkNote = make(
    "p",
    { className: "soft" },
    "This is a check row, or repeats one. To keep the check fair, it is not labelled here.",
  );
  const picker = new Picker(work, {
    onPick: (label) => {
      if (label) store(label);
      move(1);
    },
    onToggle: (label) => store(label || null),
  });
  const steps = make("div", { className: "buttons spread" }, back, place, next);
  const dialog = openDialog(
    "Row",
    make(
      "div",
      { className: "row-dialog" },
      make("div", {}, card, rows.length > 1 && steps),
      make("div", {}, checkNote, picker.element),
    ),
  );

  /** @param {string | null} label */
  function store(label) {
    const row = rows[position];
    if (row && label !== work.stateOf(row).label) work.label([row], { label, purpose: "fit" });
  }

  /** @param {number} step */
  function move(step) {
    position = Math.min(Math.max(position + step, 0), rows.length - 1);
    draw();
    card.scrollTop = 0;
    if (picker.element.hidden) card.focus();
    else picker.focus();
  }

  function draw() {
    const row = rows[position];
    if (!row) return;
    const isCheck = work.isCheck(row);
    const toCluster = () => {
      dialog.close();
      openCluster(row.cluster);
    };
    fill(
      card,
      rowFacts(row, work),
      rowInFull(row, pattern),
      row.cluster >= 0 &&
        !isCheck &&
        make(
          "button",
          { className: "link", title: "List this cluster", onclick: toCluster },
          clusterTitle(work.corpus, row.cluster),
        ),
    );
    place.textContent = `${number(position + 1)} of ${number(rows.length)}`;
    back.disabled = position === 0;
    next.disabled = position === rows.length - 1;
    checkNote.hidden = !isCheck;
    picker.element.hidden = isCheck;
    const label = work.stateOf(row).label ?? "";
    picker.show(label, label || suggestionFor(row, work));
  }

  dialog.onkeydown = (event) => {
    if (isTextBox(event.target)) return;
    if (event.key === "ArrowLeft") move(-1);
    else if (event.key === "ArrowRight") move(1);
    else if (!picker.element.hidden) picker.onKey(event);
  };
  work.addEventListener("change", draw);
  dialog.addEventListener("close", () => work.removeEventListener("change", draw));
  move(0);
}

/**
 * Asks for one label for all the rows, or to take their labels away.
 * @param {Work} work
 * @param {Row[]} rows None of them a check row.
 */
export function labelInBulk(work, rows) {
  const labelled = rows.filter((row) => work.stateOf(row).label);
  const removable = rows.filter((row) => work.answers.get(row.key)?.label);
  const picker = new Picker(work, {
    onPick: (label) => {
      dialog.close();
      if (!label) return;
      // A row that has this label already keeps its purpose.
      const changed = rows.filter((row) => work.stateOf(row).label !== label && !work.isCheck(row));
      work.label(changed, { label, purpose: "bulk" });
      offerUndo(`Labelled ${counted(changed.length, "row")} as `, isolated(describeLabel(label)));
    },
  });

  function removeLabels() {
    dialog.close();
    work.label(removable, { label: null, purpose: "bulk" });
    offerUndo(`Removed ${counted(removable.length, "label")}`);
  }

  /** @param {import("./dom.js").Child[]} message */
  function offerUndo(...message) {
    const undo = make("button", { onclick: () => work.undo() }, "Undo");
    toast(make("span", {}, ...message), undo);
    work.addEventListener("change", () => toast(), { once: true }); // Undo would mean another step
  }

  const dialog = openDialog(
    `Label ${counted(rows.length, "row")}`,
    labelled.length > 0 &&
      make(
        "p",
        { className: "suspect" },
        `This replaces the label of ${counted(labelled.length, "row")}. `,
        removable.length > 0 && make("button", { onclick: removeLabels }, "Remove labels instead"),
      ),
    picker.element,
  );
  dialog.onkeydown = (event) => picker.onKey(event);
  picker.show("", "");
  picker.focus();
}
