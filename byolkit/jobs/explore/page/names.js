// The names of classes: what typed text may mean, and which key stands for each class.

/** The label cell for "none of these", as in readers/labels.py. */
export const NO_CLASS = "(none)";

/** What people type when they have no answer. */
const NOTES = /^([?.\-\s]+|n\/?a|idk|skip|unsure|not sure|(i )?(don['’]?t|do not) know|todo|tbd)$/;
const HEDGE = /\b(maybe|probably|perhaps)\b|\?/g;
const NONE = /^(\(?none\)?|none of these)$/;
/** A name this long may hold two slips, and a shorter one only one. */
const LONG_NAME = 9;

/** @param {string} label */
export function splitLabel(label) {
  return label && label !== NO_CLASS ? label.split("|") : [];
}

/** @param {string[]} names */
export function joinLabel(names) {
  return [...new Set(names)].sort().join("|");
}

/** @param {string} label */
export function describeLabel(label) {
  return label === NO_CLASS ? "None of these" : splitLabel(label).join(" + ");
}

/**
 * The name in lower case, with single spaces between its words and no final full stop.
 * @param {string} name
 */
function plainName(name) {
  return name
    .normalize("NFKC")
    .toLowerCase()
    .replace(/[\u00ad\u200b\u200e\u200f\u2060\ufeff]/g, "")
    .replace(/([\p{L}\p{N}])[_-]+(?=\p{L})|(\p{L})[_-]+(?=\p{N})/gu, "$1$2 ")
    .replace(/\s+/g, " ")
    .trim()
    .replace(/(\p{L})\.$/u, "$1");
}

/**
 * Names with the same key are one class, as "SeaLake" and "sea_lake" are for readers/classes.py.
 * @param {string} name
 */
function nameKey(name) {
  return plainName(name).replace(/(?<=\p{L}) | (?=\p{L})/gu, "");
}

/**
 * The label that `typed` stands for, with each class spelled as in `classes`.
 * @param {string} typed
 * @param {string[]} classes
 */
export function spelledLabel(typed, classes) {
  if (plainName(typed) === NO_CLASS) return NO_CLASS;
  const parts = typed.split("|").map((part) => part.replace(/\s+/g, " ").trim());
  const names = parts.filter((part) => plainName(part) && plainName(part) !== NO_CLASS);
  /** @param {string} name */
  const spelled = (name) =>
    [...classes, ...names].find((other) => nameKey(other) === nameKey(name)) ?? name;
  return joinLabel(names.map((name) => (classes.includes(name) ? name : spelled(name))));
}

/**
 * The labels that typed text may mean, the likeliest first; "" stands for skipping the row.
 * With a question, Enter must not take the first one unasked.
 * @param {string} typed
 * @param {string[]} classes
 * @returns {{labels: string[], question: string}}
 */
export function readTyped(typed, classes) {
  const label = spelledLabel(typed, classes);
  if (!label) return { labels: [], question: "" };
  const names = splitLabel(label);
  const plain = plainName(label);
  const starting = classes.filter((name) => nameKey(name).startsWith(nameKey(label)));
  const containing = classes.filter((name) =>
    plain.split(" ").every((word) => plainName(name).includes(word)),
  );
  /** @param {string[]} labels */
  const offer = (labels, question = "") => ({ labels: [...new Set(labels)], question });

  if (names.every((name) => classes.includes(name))) {
    return offer([label, ...starting, ...containing]);
  }
  if (starting.length) return offer([...starting, ...containing, label]);
  if (NONE.test(plain)) return offer([NO_CLASS, label], "Did you mean “None of these”?");
  if (NOTES.test(plain)) return offer(["", label], "That looks like a note. Skip the row instead?");

  const listed = splitLabel(spelledLabel(typed.replace(/[,;]/g, "|"), classes));
  const mended = joinLabel(names.map((name) => nearestClass(name, classes) ?? name));
  const likely = [mended, ...containing].filter((other) => other !== label);
  if (listed.length > 1 && listed.every((name) => classes.includes(name))) {
    likely.unshift(joinLabel(listed));
  }
  if (!likely[0]) return offer([label]);
  return offer([...likely, label], `Did you mean “${describeLabel(likely[0])}”?`);
}

/**
 * The class of which `name` may be a misspelling. "Tier 1" and "Tier 2" are no slips.
 * @param {string} name
 * @param {string[]} classes
 */
function nearestClass(name, classes) {
  const typed = nameKey(plainName(name).replace(HEDGE, ""));
  const maxSlips = typed.length >= LONG_NAME ? 2 : 1;
  /** @param {string} text */
  const digits = (text) => text.replace(/\D/g, "");
  return classes
    .filter((other) => typed.length > 2 && digits(plainName(other)) === digits(typed))
    .map((other) => ({ other, slips: editDistance(typed, nameKey(other)) }))
    .filter(({ slips }) => slips <= maxSlips)
    .sort((a, b) => a.slips - b.slips)[0]?.other;
}

/**
 * The letters added, dropped, changed or swapped with a neighbour between two words.
 * @param {string} a
 * @param {string} b
 */
function editDistance(a, b) {
  /** @type {number[][]} */
  const table = [];
  /** @type {(i: number, j: number) => number} */
  const cost = (i, j) => (i === 0 || j === 0 ? i + j : (table[i]?.[j] ?? 0));
  for (let i = 1; i <= a.length; i++) {
    /** @type {number[]} */
    const line = [];
    table[i] = line;
    for (let j = 1; j <= b.length; j++) {
      const changed = cost(i - 1, j - 1) + (a[i - 1] === b[j - 1] ? 0 : 1);
      const isSwap = i > 1 && j > 1 && a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1];
      const swapped = isSwap ? cost(i - 2, j - 2) + 1 : Infinity;
      line[j] = Math.min(cost(i - 1, j) + 1, cost(i, j - 1) + 1, changed, swapped);
    }
  }
  return cost(a.length, b.length);
}

/**
 * Each class's key, in the order of the list. A class that is named by a digit has that digit.
 * @param {string[]} classes
 * @param {boolean} withLetters
 */
export function assignKeys(classes, withLetters) {
  const keys = [..."1234567890", ...(withLetters ? "abcdefghijklmnopqrstuvwxyz" : "")];
  const free = keys.filter((key) => !classes.includes(key));
  return new Map(classes.map((name) => [name, keys.includes(name) ? name : (free.shift() ?? "")]));
}
