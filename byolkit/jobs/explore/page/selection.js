// A list of rows, a page at a time, with a tick box for each: a cluster, a search, a part of the map.

import { labelInBulk } from "./dialogs.js";
import { counted, fill, find, findAs, make, number } from "./dom.js";
import { rowFacts, rowSnippet } from "./rows.js";

/** @import { Row } from "./data.js" */
/** @import { Work } from "./work.js" */

/**
 * @typedef {object} RowList
 * @property {Node | string} title
 * @property {Row[]} rows
 * @property {number} [total] How many such rows the corpus has, if that is known.
 * @property {string} [order] How the rows are sorted.
 * @property {RegExp} [pattern] What to mark in them.
 */

/**
 * @typedef {object} SelectionHandlers
 * @property {(list: RowList, position: number) => void} onOpen
 * @property {(row: Row | null) => void} onPoint
 */

const ROWS_PER_PAGE = 100;

export class SelectionList {
  #work;
  #handlers;
  /** @type {RowList} */
  #list = { title: "", rows: [] };
  #page = 0;
  /** @type {Map<Row, boolean>} The user's own ticks. Any other row is ticked if it has no label. */
  #ticks = new Map();
  /** Where a range starts that is ticked with Shift held. */
  #lastTicked = 0;
  /** @type {{row: Row, box: HTMLInputElement, facts: HTMLElement}[]} */
  #shown = [];
  #tickAll = findAs("tick-all", HTMLInputElement);
  #pageNumber = findAs("page-number", HTMLInputElement);

  /**
   * @param {Work} work
   * @param {SelectionHandlers} handlers
   */
  constructor(work, handlers) {
    this.#work = work;
    this.#handlers = handlers;
    find("selection-rows").classList.toggle("images", work.corpus.summary.hasImages);
    /** @param {number} page */
    const turnTo = (page) => {
      this.#turnTo(page);
      find("panel").scrollIntoView(); // on a phone, it is the whole page that scrolls
    };
    find("page-back").onclick = () => turnTo(this.#page - 1);
    find("page-on").onclick = () => turnTo(this.#page + 1);
    find("bulk").onclick = () => {
      find("selection-title").focus({ preventScroll: true }); // where the dialog hands it back
      labelInBulk(work, this.#tickedRows());
    };
    this.#pageNumber.onchange = () => turnTo(Math.round(Number(this.#pageNumber.value)) - 1);
    this.#tickAll.onchange = () => this.#tick(this.#list.rows, this.#tickAll.checked);
    work.addEventListener("change", () => this.#onChange());
  }

  /** @param {RowList} list */
  show(list) {
    this.#list = list;
    this.#ticks = new Map();
    this.#lastTicked = 0;
    fill(find("selection-title"), list.title);
    find("selection-count").textContent = this.#describe();
    this.#turnTo(0);
  }

  #describe() {
    const { rows, total, order } = this.#list;
    const { isSampled, points } = this.#work.corpus;
    let count = counted(rows.length, "row");
    if (total !== undefined && total > rows.length) {
      count = `${number(rows.length)} of its ${number(total)} rows are in this page`;
    } else if (total === undefined && isSampled) {
      count += ` among the ${number(points.length)} in this page`;
    }
    return order ? `${count}, ${order}` : count;
  }

  /** @param {Row} row */
  #isTicked(row) {
    return !this.#work.isCheck(row) && (this.#ticks.get(row) ?? !this.#work.stateOf(row).label);
  }

  #tickedRows() {
    return this.#list.rows.filter((row) => this.#isTicked(row));
  }

  /**
   * @param {Row[]} rows
   * @param {boolean} isTicked
   */
  #tick(rows, isTicked) {
    for (const row of rows) this.#ticks.set(row, isTicked);
    this.#drawTicks();
  }

  #onChange() {
    for (const { row, facts } of this.#shown) fill(facts, rowFacts(row, this.#work));
    this.#drawTicks();
  }

  /** @param {number} page */
  #turnTo(page) {
    const { rows } = this.#list;
    const pageCount = Math.max(Math.ceil(rows.length / ROWS_PER_PAGE), 1);
    this.#page = Math.min(Math.max(page, 0), pageCount - 1);
    const start = this.#page * ROWS_PER_PAGE;
    this.#shown = [];
    const items = rows
      .slice(start, start + ROWS_PER_PAGE)
      .map((row, offset) => this.#item(row, start + offset));
    fill(find("selection-rows"), ...items);
    find("selection-rows").scrollTop = 0;
    find("pager").hidden = pageCount === 1;
    find("page-count").textContent = `of ${number(pageCount)}`;
    this.#pageNumber.value = String(this.#page + 1);
    this.#pageNumber.max = String(pageCount);
    this.#drawTicks();
  }

  /**
   * @param {Row} row
   * @param {number} position
   */
  #item(row, position) {
    const box = make("input", { type: "checkbox", ariaLabel: `Include row ${row.id}` });
    box.onclick = (event) => {
      const from = event.shiftKey ? this.#lastTicked : position;
      const range = this.#list.rows.slice(Math.min(from, position), Math.max(from, position) + 1);
      this.#lastTicked = position;
      this.#tick(range, box.checked);
    };
    const facts = make("span", {}, rowFacts(row, this.#work));
    const open = () => this.#handlers.onOpen(this.#list, position);
    const point = () => this.#handlers.onPoint(row);
    const leave = () => this.#handlers.onPoint(null);
    this.#shown.push({ row, box, facts });
    return make(
      "li",
      { onpointerenter: point, onpointerleave: leave },
      make("label", {}, box),
      make(
        "button",
        { className: "entry", onclick: open, onfocus: point, onblur: leave },
        rowSnippet(row, this.#list.pattern),
        facts,
      ),
    );
  }

  #drawTicks() {
    for (const { row, box } of this.#shown) {
      box.checked = this.#isTicked(row);
      box.disabled = this.#work.isCheck(row);
    }
    const ticked = this.#tickedRows().length;
    const allowed = this.#list.rows.filter((row) => !this.#work.isCheck(row)).length;
    this.#tickAll.checked = ticked > 0 && ticked === allowed;
    this.#tickAll.indeterminate = ticked > 0 && ticked < allowed;
    const bulk = findAs("bulk", HTMLButtonElement);
    bulk.textContent = `Label ${counted(ticked, "row")}`;
    bulk.disabled = ticked === 0;
  }
}
