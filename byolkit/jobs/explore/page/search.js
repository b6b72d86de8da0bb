// Search over whole texts, paths and ids.

/** @import { Corpus } from "./data.js" */

/**
 * The rows that hold the phrase, whatever its case and spacing. A row with that very id is first.
 * @param {Corpus} corpus
 * @param {string} phrase
 */
export function searchRows(corpus, phrase) {
  const sought = phrase.trim();
  // An accent may be stored as part of its letter, or after it.
  const forms = new Set([sought, sought.normalize("NFC"), sought.normalize("NFD")]);
  const sources = [...forms].map((form) =>
    form.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, "\\s+"),
  );
  const pattern = new RegExp(`(${sources.join("|")})`, "iu");
  const others = corpus.points.filter(
    (row) => row.id !== sought && (pattern.test(row.content) || pattern.test(row.id)),
  );
  const withThatId = (corpus.byId.get(sought) ?? []).filter((row) => row.cluster >= 0);
  return { rows: [...withThatId, ...others], pattern };
}
