// Starts the page. inlining.py puts this module and all that it imports into one scope, so no two
// modules may declare the same top-level name.

import { loadCorpus } from "./data.js";
import { find, isTextBox, make, toast } from "./dom.js";
import { setUpExplorer } from "./explorer.js";
import { Queue } from "./queue.js";
import { saveSheet, setUpSaving } from "./saving.js";
import { Store } from "./store.js";
import { makeTabs } from "./tabs.js";
import { Work } from "./work.js";

async function startPage() {
  const project = document.documentElement.dataset.project ?? "";
  const [corpus, store] = await Promise.all([loadCorpus(), Store.open(project)]);
  const work = new Work(corpus, store);
  const progress = make("span", { className: "count" });
  const queue = new Queue(work, progress);
  setUpExplorer(work);
  setUpSaving(work);

  // The address names the view, so that a reload returns to it.
  const showView = makeTabs(find("views"), [
    {
      title: ["Explore"],
      panel: find("explore"),
      onShow: () => history.replaceState(null, "", "#"),
    },
    {
      title: ["Label ", progress],
      panel: find("label"),
      onShow: (byArrow) => {
        history.replaceState(null, "", "#labelling");
        if (!byArrow) queue.focus();
      },
    },
  ]);
  showView(location.hash === "#labelling" ? 1 : 0);

  function undo() {
    if (!work.canUndo) return;
    const rows = work.undo();
    queue.returnTo(rows);
    // In the queue, the row itself comes back.
    if (find("label").hidden || rows.length !== 1) toast("The last step was undone.");
  }

  find("undo").onclick = undo;
  addEventListener("keydown", (event) => {
    const shortcut = event.ctrlKey || event.metaKey ? event.key.toLowerCase() : "";
    const hasDialog = document.querySelector("dialog[open]") !== null;
    if (shortcut === "s") {
      event.preventDefault();
      if (!hasDialog) saveSheet(work);
    } else if (shortcut === "z" && !event.shiftKey && !isTextBox(event.target)) {
      event.preventDefault();
      undo();
    } else if (!hasDialog && !find("label").hidden) {
      queue.onKey(event);
    }
  });
  // Some browsers pass no messages between pages that were opened from files.
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden) store.refresh();
  });
  find("loading").remove();
}

startPage();
