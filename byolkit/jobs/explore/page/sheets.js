// Turns the work into the rows of a sheet, and a sheet's rows into work.

import { groupBy } from "./data.js";
import { spelledLabel, splitLabel } from "./names.js";
import { isUnsaved } from "./work.js";

/** @import { Corpus, Row } from "./data.js" */
/** @import { State, Work } from "./work.js" */

/** @typedef {{id: string, content: string, label: string | null, purpose: string}} SheetRow */

const PURPOSES = ["fit", "check", "bulk"];

/**
 * Every label so far, with those of earlier rounds, so that the newest sheet is all one needs.
 *
 * classify.py takes a blank check row for one that fits no class. So a skipped one stays blank,
 * and those that the user has not reached are left out. They come in a random order, which
 * makes the rows up to any point a fair sample.
 * @param {Work} work
 * @returns {SheetRow[]}
 */
export function sheetRows(work) {
  const { sheet, known } = work.corpus;
  const checks = sheet.filter((row) => row.purpose === "check");
  const lastReached = checks.findLastIndex((row) => {
    const { label, purpose } = work.stateOf(row);
    return label !== null && purpose === "check";
  });
  const unreached = new Set(checks.slice(lastReached + 1));

  /** @type {Map<string, SheetRow>} */
  const rows = new Map();
  for (const row of [...sheet, ...known]) {
    const { label, purpose } = work.stateOf(row);
    if (label === null && unreached.has(row)) continue;
    const { id, content } = row.known ?? row;
    rows.set(row.key, { id, content, label, purpose });
  }
  for (const [key, answer] of work.answers) {
    const listed = rows.get(key);
    if (listed?.label || listed?.purpose === "check") continue;
    if (answer.label || (answer.label === "" && answer.purpose === "check")) {
      rows.set(key, answer);
    } else if (answer.savedLabel !== null) {
      // A blank bulk row withdraws the label that an older sheet in the folder still has.
      rows.set(key, { ...answer, purpose: "bulk" });
    }
  }
  return [...rows.values()];
}

/**
 * The header and the cells.
 * @param {SheetRow[]} rows
 * @param {boolean} hasImages
 */
export function sheetTable(rows, hasImages) {
  const header = ["id", hasImages ? "path" : "text", "label", "purpose"];
  return [header, ...rows.map((row) => [row.id, row.content, row.label ?? "", row.purpose])];
}

/**
 * The filled-in rows of a table, or null if it is no sheet.
 * @param {string[][]} table
 * @returns {SheetRow[] | null}
 */
export function filledRows([header = [], ...lines]) {
  const columns = header.map((name) => name.trim().toLowerCase());
  const contentColumn = columns.includes("path") ? "path" : "text";
  if (!columns.includes("label") || !columns.includes(contentColumn)) return null;
  const rows = lines.map((cells) => {
    /** @param {string} name */
    const cell = (name) => cells[columns.indexOf(name)] ?? "";
    const purpose = cell("purpose").trim().toLowerCase();
    return {
      id: cell("id"),
      content: cell(contentColumn),
      label: cell("label").trim(),
      purpose: PURPOSES.includes(purpose) ? purpose : "fit",
    };
  });
  return rows.filter((row) => row.label);
}

/**
 * Finds the page's row for each of a sheet's. A label that is not yet saved is never replaced.
 * @param {SheetRow[]} filled
 * @param {Work} work
 */
export function matchSheet(filled, work) {
  const findRow = rowFinder(work.corpus);
  const classes = [...work.classes];
  /** @type {Map<string, string>} */
  const spellings = new Map();
  /** @type {Map<Row, State>} */
  const states = new Map();
  let missing = 0;
  let kept = 0;
  for (const sheetRow of filled) {
    const row = findRow(sheetRow);
    if (!row) {
      missing++;
      continue;
    }
    const typed = sheetRow.label ?? "";
    const label = spellings.get(typed) ?? spelledLabel(typed, classes);
    spellings.set(typed, label);
    classes.push(...splitLabel(label).filter((name) => !classes.includes(name)));
    const answer = work.answers.get(row.key);
    if (answer?.label && answer.label !== label && isUnsaved(answer)) kept++;
    else states.set(row, { label, purpose: sheetRow.purpose });
  }
  return { states, missing, kept };
}

/**
 * An id alone is not enough, since every corpus without ids has a row 1. A text alone is,
 * if only one row has it: a spreadsheet may have turned the id 007 into 7.
 * @param {Corpus} corpus
 * @returns {(sheetRow: SheetRow) => Row | undefined}
 */
function rowFinder(corpus) {
  const byContent = groupBy(corpus.rows, (row) => row.content);
  return ({ id, content }) => {
    const sameId = corpus.byId.get(id) ?? [];
    const sameContent = byContent.get(content) ?? [];
    return (
      sameId.find((row) => row.content === content) ??
      sameId.find((row) => isSameText(content, row.content)) ??
      (sameContent.length === 1 ? sameContent[0] : undefined)
    );
  };
}

/**
 * Whether a spreadsheet may have made `saved` of `original`. It changes spaces and line breaks,
 * and writes `?` for each character that its encoding lacks.
 * @param {string} saved
 * @param {string} original
 */
function isSameText(saved, original) {
  const a = saved.replace(/\s/g, "");
  const b = original.replace(/\s/g, "");
  /** @type {(character: string, at: number) => boolean} */
  const agrees = (character, at) =>
    character === b[at] || (character === "?" && b.charCodeAt(at) > 127);
  return a.length === b.length && a.split("").every(agrees);
}
