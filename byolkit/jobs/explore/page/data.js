// Reads what report.py packed into the page.

import { find } from "./dom.js";

/**
 * What holds for the whole corpus. Rows are named by their index in it.
 * @typedef {object} Summary
 * @property {string} corpus A digest of all rows.
 * @property {number} total
 * @property {boolean} hasImages
 * @property {{name: string, size: number, isNew: boolean}[]} clusters
 * @property {number} duplicateCount
 * @property {[first: number, size: number][]} duplicateSets
 * @property {number[]} outliers
 * @property {{text: string, count: number}[]} boilerplate
 * @property {[row: number, purpose: string][]} sheet
 * @property {string} sheetName
 * @property {number} knownCount The labelled rows that explore.py was given.
 * @property {string[]} classes
 * @property {boolean} multiLabel
 */

/**
 * A row as `--labels_file` has it.
 * @typedef {object} Known
 * @property {string} id
 * @property {string} content
 * @property {string} label
 * @property {string} purpose
 * @property {string} suspected The label that it seems to deserve, or "".
 */

/**
 * @typedef {object} PackedRow
 * @property {number} row
 * @property {string} id
 * @property {string} content
 * @property {[x: number, y: number, cluster: number, rank: number]} [point]
 * @property {number} [first]
 * @property {string} [guess]
 * @property {Omit<Known, "content"> & {content?: string}} [known]
 * @property {string} [image]
 * @property {string} [digest]
 */

/**
 * @typedef {object} Row
 * @property {number} index
 * @property {string} key Names the row in any report: its id, and its text or its image's digest.
 * @property {string} id
 * @property {string} content A whole text, or an image's path.
 * @property {string} image A JPEG in base64, or "".
 * @property {number} x From 0 to 1, as is y.
 * @property {number} y
 * @property {number} cluster -1 for a labelled row that is not in the corpus.
 * @property {number} rank Lower is more typical of the cluster.
 * @property {number} first The first row that this one repeats, or else its own index.
 * @property {string} guess
 * @property {string} purpose "fit" or "check" for a row of this round's sheet, or else "".
 * @property {Known | null} known
 */

const MAX_COORDINATE = 9999;

export class Corpus {
  /**
   * @param {Summary} summary
   * @param {Row[]} rows
   */
  constructor(summary, rows) {
    this.summary = summary;
    /** Every row in the page, in the order of the input. */
    this.rows = rows.sort((a, b) => a.index - b.index);
    /** Those that are in the corpus, and so on the map. */
    this.points = rows.filter((row) => row.cluster >= 0);
    this.isSampled = this.points.length < summary.total;
    this.byIndex = new Map(rows.map((row) => [row.index, row]));
    this.byKey = new Map(rows.map((row) => [row.key, row]));
    this.byId = groupBy(rows, (row) => row.id);
    this.byFirst = groupBy(this.points, (row) => row.first);
    /** The rows of each cluster, the most typical first. */
    this.byCluster = groupBy(
      this.points.toSorted((a, b) => a.rank - b.rank),
      (row) => row.cluster,
    );
    this.sheet = this.rowsAt(summary.sheet.map(([index]) => index));
    this.known = rows.filter((row) => row.known);
    this.hasAllKnown = this.known.length === summary.knownCount;
  }

  /**
   * Those of the rows that the page holds.
   * @param {number[]} indices
   */
  rowsAt(indices) {
    return indices.flatMap((index) => this.byIndex.get(index) ?? []);
  }
}

export async function loadCorpus() {
  const [summaryLine = "", ...rowLines] = (await unpackedText()).split("\n").slice(0, -1);
  /** @type {Summary} */
  const summary = JSON.parse(summaryLine);
  const purposes = new Map(summary.sheet);
  const rows = rowLines.map((line) => unpackedRow(JSON.parse(line), purposes));
  return new Corpus(summary, rows);
}

function unpackedText() {
  const element = find("data");
  const binary = atob(element.textContent ?? "");
  element.remove();
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).text();
}

/**
 * @param {PackedRow} packed
 * @param {Map<number, string>} purposes
 * @returns {Row}
 */
function unpackedRow({ row, id, content, point, first, guess, known, image, digest }, purposes) {
  const [x, y, cluster, rank] = point ?? [0, 0, -1, 0];
  return {
    index: row,
    key: `${id}\n${digest ?? content}`,
    id,
    content,
    image: image ?? "",
    x: x / MAX_COORDINATE,
    y: y / MAX_COORDINATE,
    cluster,
    rank,
    first: first ?? row,
    guess: guess ?? "",
    purpose: purposes.get(row) ?? "",
    known: known ? { content, ...known } : null,
  };
}

/**
 * @template Item, Key
 * @param {Item[]} items
 * @param {(item: Item) => Key} keyOf
 */
export function groupBy(items, keyOf) {
  /** @type {Map<Key, Item[]>} */
  const groups = new Map();
  for (const item of items) {
    const group = groups.get(keyOf(item));
    if (group) group.push(item);
    else groups.set(keyOf(item), [item]);
  }
  return groups;
}
