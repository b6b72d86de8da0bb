// The label that Enter accepts.

import { splitLabel } from "./names.js";

/** @import { Row } from "./data.js" */
/** @import { Work } from "./work.js" */

/**
 * The classifier's guess, or else the label of the nearest labelled row in the same cluster.
 * A check row gets none, or it would be no fair check.
 * @param {Row} row
 * @param {Work} work
 */
export function suggestionFor(row, work) {
  if (work.isCheck(row)) return "";
  if (row.known) return row.known.label; // a reflex must not replace the user's label
  const isInNewCluster = work.corpus.summary.clusters[row.cluster]?.isNew;
  const guess = isInNewCluster ? "" : row.guess;
  const names = splitLabel(guess);
  if (names.length && names.every((name) => work.classes.includes(name))) return guess;
  return nearestLabel(row, work);
}

/**
 * @param {Row} row
 * @param {Work} work
 */
function nearestLabel(row, work) {
  let nearest = { label: "", distance: Infinity };
  for (const other of work.corpus.byCluster.get(row.cluster) ?? []) {
    const distance = Math.hypot(other.x - row.x, other.y - row.y);
    if (other === row || distance >= nearest.distance) continue;
    const { label } = work.stateOf(other);
    if (label && !work.isCheck(other)) nearest = { label, distance };
  }
  return nearest.label;
}
