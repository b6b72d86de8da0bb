// The Label view: the rows that explore.py chose, one at a time.

import { counted, fill, find, findAs, isolated, isTextBox, make, number } from "./dom.js";
import { describeLabel } from "./names.js";
import { Picker } from "./picker.js";
import { badge, rowFacts, rowInFull } from "./rows.js";
import { saveSheet } from "./saving.js";
import { suggestionFor } from "./suggestions.js";

/** @import { Corpus, Row } from "./data.js" */
/** @import { Work } from "./work.js" */

/** Rows with suggestions come first, while the list of classes takes shape. */
const ROWS_BEFORE_FIRST_CHECK = 10;

/**
 * Suspect labels, and then the sheet. Check rows are spread among the others, so that someone
 * who stops early has both kinds.
 * @param {Corpus} corpus
 */
function queueOrder(corpus) {
  // Mending only those check rows that the classifier disputes would flatter it.
  const suspects = corpus.known.filter(
    ({ known, purpose }) => known?.suspected && known.purpose !== "check" && !purpose,
  );
  const fits = corpus.sheet.filter((row) => row.purpose !== "check");
  const checks = corpus.sheet.filter((row) => row.purpose === "check");
  const opening = fits.splice(0, ROWS_BEFORE_FIRST_CHECK);
  /** @param {Row[]} rows */
  const spread = (rows) => rows.map((row, index) => ({ row, at: (index + 0.5) / rows.length }));
  const mixed = [...spread(fits), ...spread(checks)].sort((a, b) => a.at - b.at);
  return [...suspects, ...opening, ...mixed.map(({ row }) => row)];
}

export class Queue {
  #work;
  #rows;
  #picker;
  #tabCount;
  /** One past the last row is the closing card. */
  #position = 0;
  /** Once the user is at work on a row, it stays in view whatever labels it. */
  #isPinned = false;

  /**
   * @param {Work} work
   * @param {HTMLElement} tabCount Shows the progress in the view's tab.
   */
  constructor(work, tabCount) {
    this.#work = work;
    this.#tabCount = tabCount;
    this.#rows = queueOrder(work.corpus);
    this.#picker = new Picker(work, {
      onPick: (label) => (label ? this.#answer(label) : this.#forward()),
      onToggle: (label) => this.#store(label || null),
    });
    find("queue-classes").append(this.#picker.element);
    find("back").onclick = () => this.#goTo(this.#position - 1);
    find("skip").onclick = () => this.#forward();
    work.addEventListener("change", () => this.#onChange());
    this.#onChange();
  }

  focus() {
    if (this.#row) this.#picker.focus();
    else find("card").focus({ preventScroll: true });
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    if (isTextBox(event.target) || event.defaultPrevented) return;
    const isPlain = !(event.altKey || event.ctrlKey || event.metaKey);
    if (event.key === "ArrowLeft" && isPlain) {
      this.#goTo(this.#position - 1);
    } else if (event.key === "ArrowRight" && isPlain) {
      // A key that is held down may pass answered rows, but skips none.
      if (!event.repeat || (this.#row && this.#answerTo(this.#row) !== null)) this.#forward();
    } else if (this.#row) {
      this.#picker.onKey(event);
    }
  }

  /**
   * Goes back to a row whose label was just undone.
   * @param {Row[]} rows
   */
  returnTo(rows) {
    const position = rows.length === 1 && rows[0] ? this.#rows.indexOf(rows[0]) : -1;
    fill(find("last-answer"));
    if (position >= 0) this.#goTo(position);
  }

  get #row() {
    return this.#rows[this.#position];
  }

  /**
   * The row's label in this round: "" if it was skipped, and null if it is still open.
   * @param {Row} row
   */
  #answerTo(row) {
    if (!row.purpose) return this.#work.answers.get(row.key)?.label ?? null;
    const { label, purpose } = this.#work.stateOf(row);
    // A row that was labelled before it was drawn as a check row is asked again.
    return row.purpose === "check" && purpose !== "check" ? null : label;
  }

  /** @param {string | null} label */
  #store(label) {
    const row = this.#row;
    if (!row || label === this.#answerTo(row)) return;
    this.#isPinned = true;
    this.#work.label([row], { label, purpose: row.purpose || "fit" });
  }

  /** @param {string} label */
  #answer(label) {
    const row = this.#row;
    if (!row) return;
    this.#store(label);
    fill(
      find("last-answer"),
      "Last: ",
      badge(describeLabel(label), "label"),
      " ",
      isolated(row.content.slice(0, 200)),
    );
    const nextSkipped = this.#rows.findIndex(
      (other, index) => index > this.#position && this.#answerTo(other) === "",
    );
    const open = this.#firstOpen();
    this.#goTo(open === this.#rows.length && nextSkipped >= 0 ? nextSkipped : open);
  }

  /** Skips an open row, and passes one that is answered. */
  #forward() {
    const isOpen = this.#row && this.#answerTo(this.#row) === null;
    if (isOpen) this.#store("");
    this.#goTo(isOpen ? this.#firstOpen() : this.#position + 1);
  }

  #firstOpen() {
    const open = this.#rows.findIndex((row) => this.#answerTo(row) === null);
    return open < 0 ? this.#rows.length : open;
  }

  /** @param {number} position */
  #goTo(position) {
    this.#position = Math.min(Math.max(position, 0), this.#rows.length);
    this.#isPinned = this.#position !== this.#firstOpen();
    this.#draw();
    find("card").scrollTop = 0;
    this.focus();
  }

  /** Follows labels that were given in bulk, in an opened sheet or in another tab. */
  #onChange() {
    if (!this.#isPinned) this.#position = this.#firstOpen();
    this.#draw();
  }

  #draw() {
    const row = this.#row;
    const total = this.#rows.length;
    const answers = this.#rows.map((other) => this.#answerTo(other));
    const labelled = answers.filter(Boolean).length;
    const skipped = answers.filter((label) => label === "").length;
    const progress = findAs("progress", HTMLProgressElement);
    progress.max = total || 1;
    progress.value = labelled + skipped;
    this.#tabCount.textContent = `${number(labelled)}/${number(total)}`;
    find("queue-place").textContent = row ? `Row ${this.#position + 1} of ${number(total)}` : "";
    find("queue-counts").textContent = `${number(labelled)} labelled, ${number(skipped)} skipped`;
    find("skip-name").textContent = answers[this.#position] ? "Next" : "Skip";
    findAs("back", HTMLButtonElement).disabled = this.#position === 0;
    findAs("skip", HTMLButtonElement).disabled = !row;
    findAs("undo", HTMLButtonElement).disabled = !this.#work.canUndo;
    find("queue-classes").hidden = !row;
    if (row) this.#drawRow(row);
    else this.#drawEnd(labelled, answers.indexOf(""));
  }

  /** @param {Row} row */
  #drawRow(row) {
    const known = row.purpose ? null : row.known;
    const change = () => this.#answer(known?.suspected ?? "");
    fill(
      find("card"),
      rowFacts(row, this.#work),
      rowInFull(row),
      row.purpose === "check" &&
        make(
          "p",
          { className: "soft" },
          "Drawn at random to measure the classifier, so it has no suggestion.",
        ),
      known &&
        make(
          "p",
          { className: "suspect" },
          "Suspect label. It was labelled ",
          make("b", {}, isolated(describeLabel(known.label))),
          ", but looks like ",
          make("b", {}, isolated(describeLabel(known.suspected))),
          ". ",
          make("button", { onclick: change }, "Change it"),
        ),
    );
    const answer = this.#answerTo(row);
    this.#picker.show(answer ?? "", answer || suggestionFor(row, this.#work));
  }

  /**
   * @param {number} labelled
   * @param {number} firstSkipped
   */
  #drawEnd(labelled, firstSkipped) {
    const title = this.#rows.length ? "That was the last row" : "No rows were chosen for labelling";
    const save = () => saveSheet(this.#work);
    fill(
      find("card"),
      make(
        "div",
        { className: "ending" },
        make("h2", {}, title),
        make(
          "p",
          { className: "soft" },
          `${counted(labelled, "row")} labelled here. Under Explore, you can label whole clusters.`,
        ),
        make(
          "div",
          { className: "buttons" },
          make("button", { className: "primary", onclick: save }, "Save the sheet"),
          firstSkipped >= 0 &&
            make("button", { onclick: () => this.#goTo(firstSkipped) }, "Return to skipped rows"),
        ),
      ),
    );
  }
}
