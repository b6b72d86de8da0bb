// The Explore view: ties together the map, the search box, the lists and the selected rows.

import { openRow } from "./dialogs.js";
import { counted, fill, find, findAs, isolated, make, number } from "./dom.js";
import { MapGestures } from "./gestures.js";
import { MapView } from "./map.js";
import { clusterList, Overview } from "./overview.js";
import { darkScheme } from "./rows.js";
import { searchRows } from "./search.js";
import { SelectionList } from "./selection.js";

/** @import { Corpus } from "./data.js" */
/** @import { RowList } from "./selection.js" */
/** @import { Work } from "./work.js" */

/** A search waits this long for the next letter. */
const TYPING_MILLISECONDS = 120;

/** @param {Work} work */
export function setUpExplorer(work) {
  const { corpus } = work;
  const search = findAs("search", HTMLInputElement);
  const map = new MapView(corpus);
  const selection = new SelectionList(work, { onOpen: open, onPoint: (row) => map.ring(row) });
  const overview = new Overview(work, { onSelect: select, onOpen: open });
  new MapGestures(map, work, {
    onRow: (row) => open({ title: "", rows: [row] }, 0),
    onCluster: selectCluster,
    onArea: (rows) => select({ title: "Selected on the map", rows }),
  });
  /** @type {Element | null} Gets the focus back when the selection is closed. */
  let opener = null;
  let searchTimer = 0;

  /** @param {RowList | null} list Null returns to the overview. */
  function show(list) {
    find("overview").hidden = list !== null;
    find("selection").hidden = list === null;
    selection.show(list ?? { title: "", rows: [] });
    map.highlight(list?.rows ?? null);
    map.ring(null);
  }

  /** @param {RowList} list */
  function select(list) {
    opener = document.activeElement;
    search.value = "";
    show(list);
    find("selection-title").focus({ preventScroll: true });
    find("panel").scrollIntoView(); // on a phone, it lies under the map
  }

  /** @param {number} cluster */
  function selectCluster(cluster) {
    select(clusterList(corpus, cluster));
  }

  /**
   * @param {RowList} list
   * @param {number} position
   */
  function open(list, position) {
    openRow(work, list, position, selectCluster);
  }

  function closeSelection() {
    search.value = "";
    show(null);
    if (opener instanceof HTMLElement) opener.focus();
  }

  function showSearch() {
    const phrase = search.value.trim();
    const title = make("span", {}, "Search for “", isolated(phrase), "”");
    opener = search;
    show(phrase ? { title, ...searchRows(corpus, phrase) } : null);
  }

  search.oninput = () => {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(showSearch, TYPING_MILLISECONDS);
  };
  if (corpus.summary.hasImages) search.placeholder = "Search paths";
  find("selection-back").onclick = closeSelection;
  find("selection").onkeydown = (event) => {
    if (event.key === "Escape") closeSelection();
  };
  darkScheme.addEventListener("change", () => overview.draw());
  describeCorpus(corpus);
}

/** @param {Corpus} corpus */
function describeCorpus({ summary, points, isSampled }) {
  const counts = [
    counted(summary.total, summary.hasImages ? "image" : "row"),
    counted(summary.clusters.length, "cluster"),
    counted(summary.duplicateCount, "duplicate"),
  ];
  const sample =
    `To stay small, this page holds ${number(points.length)} of them: the rows to label, ` +
    "examples for each list, and a random sample. The map, search and bulk labelling cover " +
    "only those. rows.csv has every row.";
  fill(
    find("counts"),
    counts.join(" · "),
    isSampled && make("span", { className: "sampled" }, sample),
  );
}
