// The lists beside the map: clusters, duplicates, outliers, boilerplate and classes.

import { counted, fill, find, isolated, make, number } from "./dom.js";
import { describeLabel, NO_CLASS } from "./names.js";
import { clusterTitle, rowImage, rowSnippet } from "./rows.js";
import { searchRows } from "./search.js";
import { makeTabs } from "./tabs.js";

/** @import { Corpus, Row } from "./data.js" */
/** @import { Child } from "./dom.js" */
/** @import { RowList } from "./selection.js" */
/** @import { Work } from "./work.js" */

/**
 * @typedef {object} OverviewHandlers
 * @property {(list: RowList) => void} onSelect
 * @property {(list: RowList, position: number) => void} onOpen
 */

const THUMBNAILS_PER_CLUSTER = 6;
const SETS_AT_A_TIME = 100;

/**
 * @param {Corpus} corpus
 * @param {number} cluster
 * @returns {RowList}
 */
export function clusterList(corpus, cluster) {
  return {
    title: clusterTitle(corpus, cluster),
    rows: corpus.byCluster.get(cluster) ?? [],
    total: corpus.summary.clusters[cluster]?.size,
    order: "the most typical first",
  };
}

export class Overview {
  #work;
  #corpus;
  #handlers;
  /** @type {() => Child[]} Builds the list that is shown. */
  #build = () => [];
  #shownSets = SETS_AT_A_TIME;

  /**
   * @param {Work} work
   * @param {OverviewHandlers} handlers
   */
  constructor(work, handlers) {
    this.#work = work;
    this.#corpus = work.corpus;
    this.#handlers = handlers;
    const classes = () => this.#classes();
    /** @type {Map<string, () => Child[]>} */
    const lists = new Map([
      ["Clusters", () => this.#clusters()],
      ["Duplicates", () => this.#duplicates()],
      ["Outliers", () => this.#outliers()],
      ["Boilerplate", () => this.#boilerplate()],
      ["Classes", classes],
    ]);
    if (!this.#corpus.summary.boilerplate.length) lists.delete("Boilerplate");
    const tabs = [...lists].map(([name, build]) => ({
      title: [name],
      panel: find("list"),
      onShow: () => {
        this.#build = build;
        this.draw();
        find("list").scrollTop = 0;
      },
    }));
    makeTabs(find("lists"), tabs)(0);
    work.addEventListener("change", () => {
      if (this.#build === classes) this.draw();
    });
  }

  draw() {
    fill(find("list"), ...this.#build());
  }

  /**
   * A line that opens a list of rows.
   * @param {() => RowList} list
   * @param {Child} title
   * @param {string} size
   * @param {Child} example
   */
  #entry(list, title, size, example = null) {
    return make(
      "button",
      { className: "entry", onclick: () => this.#handlers.onSelect(list()) },
      make("span", { className: "entry-top" }, title, make("span", { className: "count" }, size)),
      example,
    );
  }

  /** @param {Row[]} rows */
  #examples(rows) {
    const shown = rows.filter((row) => !this.#work.isCheck(row)).slice(0, THUMBNAILS_PER_CLUSTER);
    const children = this.#corpus.summary.hasImages
      ? shown.map((row) => rowImage(row))
      : shown.slice(0, 1).map((row) => rowSnippet(row));
    return make("span", { className: "examples" }, ...children);
  }

  #clusters() {
    const corpus = this.#corpus;
    const clusters = [...corpus.summary.clusters.entries()];
    const newCount = clusters.filter(([, { isNew }]) => isNew).length;
    const entries = clusters
      .sort(([, a], [, b]) => Number(b.isNew) - Number(a.isNew))
      .map(([cluster, { size }]) =>
        this.#entry(
          () => clusterList(corpus, cluster),
          clusterTitle(corpus, cluster),
          number(size),
          this.#examples(corpus.byCluster.get(cluster) ?? []),
        ),
      );
    const everyRow = () => ({
      title: "All rows",
      rows: corpus.points,
      total: corpus.summary.total,
    });
    return [
      newCount > 0 &&
        hint(`No known class explains ${counted(newCount, "cluster")}, marked "new".`),
      ...entries,
      this.#entry(everyRow, "All rows", number(corpus.summary.total)),
    ];
  }

  #duplicates() {
    const { summary, byFirst } = this.#corpus;
    const sets = summary.duplicateSets.filter(([first]) => byFirst.has(first));
    const entries = sets.slice(0, this.#shownSets).map(([first, total]) => {
      const rows = byFirst.get(first) ?? [];
      const list = () => ({ title: "Duplicates", rows, total });
      return this.#entry(list, rows[0] && rowSnippet(rows[0]), `${number(total)} times`);
    });
    const showMore = () => {
      this.#shownSets += SETS_AT_A_TIME;
      this.draw();
      find("list").querySelectorAll("button")[entries.length]?.focus();
    };
    return [
      hint(
        sets.length ? "The most repeated rows first. rows.csv marks them all." : "There are none.",
      ),
      ...entries,
      sets.length > entries.length && make("button", { onclick: showMore }, "Show more"),
    ];
  }

  #outliers() {
    const list = { title: "Outliers", rows: this.#corpus.rowsAt(this.#corpus.summary.outliers) };
    const entries = list.rows.map((row, position) =>
      make(
        "button",
        { className: "entry outlier", onclick: () => this.#handlers.onOpen(list, position) },
        rowSnippet(row),
        make("span", { className: "facts" }, isolated(row.id)),
      ),
    );
    const note = entries.length ? "The rows farthest from their neighbours." : "There are none.";
    return [hint(note), ...entries];
  }

  #boilerplate() {
    const entries = this.#corpus.summary.boilerplate.map(({ text, count }) =>
      this.#entry(
        () => ({ title: "Rows with this passage", ...searchRows(this.#corpus, text) }),
        make("span", { className: "text", dir: "auto" }, text),
        counted(count, "row"),
      ),
    );
    const note =
      "Passages that many rows share, such as signatures and quoted replies. They make " +
      "unrelated rows look alike, so strip them before you classify.";
    return [hint(note), ...entries];
  }

  #classes() {
    const { classes, rowsByClass } = this.#work;
    const names = rowsByClass.has(NO_CLASS) ? [...classes, NO_CLASS] : classes;
    const entries = names.map((name) => {
      const rows = rowsByClass.get(name) ?? [];
      const title = () => isolated(describeLabel(name));
      const list = () => ({ title: title(), rows, total: rows.length });
      return this.#entry(list, title(), number(rows.length), this.#examples(rows));
    });
    return entries.length ? entries : [hint("The classes appear here as you label rows.")];
  }
}

/** @param {string} text */
function hint(text) {
  return make("p", { className: "hint" }, text);
}
