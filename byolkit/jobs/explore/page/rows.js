// How a row and a cluster look, in a list and at full size.

import { isolated, make } from "./dom.js";
import { describeLabel } from "./names.js";

/** @import { Corpus, Row } from "./data.js" */
/** @import { Work } from "./work.js" */

const SNIPPET_LENGTH = 240;
const BEFORE_MATCH = 60;
const GOLDEN_ANGLE = 137.5; // hues this far apart never repeat

export const darkScheme = matchMedia("(prefers-color-scheme: dark)");

/** @param {number} cluster */
export function clusterColour(cluster) {
  const lightness = darkScheme.matches ? [62, 72, 52] : [46, 58, 36];
  return `hsl(${(cluster * GOLDEN_ANGLE + 210) % 360} 62% ${lightness[cluster % 3]}%)`;
}

/**
 * @param {Corpus} corpus
 * @param {number} cluster
 */
export function clusterTitle(corpus, cluster) {
  const { name = "", isNew = false } = corpus.summary.clusters[cluster] ?? {};
  const dot = make("span", { className: "dot" });
  dot.style.background = clusterColour(cluster);
  return make(
    "span",
    { className: "cluster-title" },
    dot,
    make("span", { className: "soft" }, `${cluster + 1} `),
    isolated(name),
    isNew && badge("new", "new"),
  );
}

/**
 * @param {string} text
 * @param {string} kind
 */
export function badge(text, kind = "") {
  return make("span", { className: `badge ${kind}` }, " ", isolated(text));
}

/** @param {Row} row */
export function rowImage(row, alt = "") {
  return make("img", { src: `data:image/jpeg;base64,${row.image}`, alt });
}

/**
 * A thumbnail, or the part of a text around the first match.
 * @param {Row} row
 * @param {RegExp | null} pattern
 */
export function rowSnippet(row, pattern = null) {
  if (row.image) return rowImage(row);
  const text = row.content;
  const matchAt = pattern ? text.search(pattern) : 0;
  const start = matchAt > 2 * BEFORE_MATCH ? matchAt - BEFORE_MATCH : 0;
  const end = start + SNIPPET_LENGTH;
  const snippet = `${start ? "…" : ""}${text.slice(start, end)}${end < text.length ? "…" : ""}`;
  return make("span", { className: "text", dir: directionOf(text) }, ...marked(snippet, pattern));
}

/**
 * The id, and what is known of the row.
 * @param {Row} row
 * @param {Work} work
 */
export function rowFacts(row, work) {
  const { label, purpose } = work.stateOf(row);
  // A label from an earlier draw, when this was no check row, would be a suggestion now.
  const isHidden = row.purpose === "check" && purpose !== "check";
  return make(
    "span",
    { className: "facts" },
    make(
      "span",
      { className: "id", title: row.id },
      !row.image && row.id && "id ",
      isolated(row.id),
    ),
    work.isCheck(row) && badge("check row"),
    label === "" && badge("skipped"),
    label && !isHidden && badge(describeLabel(label), "label"),
  );
}

/**
 * The whole text or the large image.
 * @param {Row} row
 * @param {RegExp | null} pattern
 */
export function rowInFull(row, pattern = null) {
  if (row.image) return make("div", { className: "full" }, rowImage(row, row.content));
  const className = row.content.length > SNIPPET_LENGTH ? "full text" : "full text short";
  return make("div", { className, dir: directionOf(row.content) }, ...marked(row.content, pattern));
}

/**
 * By most of the letters. A browser goes by the first, and so misorders Arabic after "iPhone".
 * @param {string} text
 */
function directionOf(text) {
  const letters = text.slice(0, 1000).match(/\p{L}/gu) ?? [];
  const rightToLeft = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;
  const count = letters.filter((letter) => rightToLeft.test(letter)).length;
  return count > letters.length / 2 ? "rtl" : "ltr";
}

/**
 * @param {string} text
 * @param {RegExp | null} pattern With one group, around all of it.
 */
function marked(text, pattern) {
  const maxPieces = 401; // marks beyond the first 200 would only slow the page
  if (!pattern) return [text];
  const pieces = text.split(pattern);
  const head = pieces.slice(0, maxPieces);
  return [
    ...head.map((piece, index) => (index % 2 ? make("mark", {}, piece) : piece)),
    pieces.slice(maxPieces).join(""),
  ];
}
