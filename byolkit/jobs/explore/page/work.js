// The user's labels and classes for this corpus, and every way to change them.

import { joinLabel, NO_CLASS, splitLabel } from "./names.js";

/** @import { Corpus, Row } from "./data.js" */
/** @import { Answer, Changes, ClassRecord, Store } from "./store.js" */

/** @typedef {{label: string | null, purpose: string}} State A null label means no answer yet. */
/** @typedef {{before: Changes, after: Changes, rows: Row[]}} Step */
/** @typedef {"multiLabel" | "letterKeys"} SettingName */

// A row's key holds a line break, so that it is never one of these.
/** @param {string} name */
const classKey = (name) => `class ${name}`;
/** @param {SettingName} name */
const settingKey = (name) => `setting ${name}`;

/** @param {Answer} answer */
export function isUnsaved(answer) {
  return (answer.label || answer.knownLabel) !== (answer.savedLabel || answer.knownLabel);
}

/** Sends a "change" event after every change, from this tab or another. */
export class Work extends EventTarget {
  /** @type {Map<string, Answer>} For rows of this corpus, also those outside the page's sample. */
  answers = new Map();
  /** @type {Map<string, Answer>} Given in this folder for rows that this corpus may not have. */
  foreignAnswers = new Map();
  /** @type {string[]} */
  classes = [];
  /** @type {Map<string, Row[]>} The rows of each class, and of NO_CLASS. */
  rowsByClass = new Map();
  /** @type {Set<number>} The `first` of each check row, so that its duplicates count too. */
  #checked = new Set();
  /** @type {Step[]} */
  #history = [];

  /**
   * @param {Corpus} corpus
   * @param {Store} store
   */
  constructor(corpus, store) {
    super();
    this.corpus = corpus;
    this.store = store;
    store.onChange = () => this.#update();
    this.#update();
  }

  /**
   * @param {Row} row
   * @returns {State}
   */
  stateOf(row) {
    const answer = this.answers.get(row.key);
    if (answer && answer.label !== null && (answer.label || !row.known)) return answer;
    return row.known ?? { label: null, purpose: row.purpose };
  }

  /**
   * Whether the row is a check row of any round, or repeats one.
   * @param {Row} row
   */
  isCheck(row) {
    return this.#checked.has(row.first);
  }

  /** @param {SettingName} name */
  isOn(name) {
    const record = this.store.records.get(settingKey(name));
    if (record?.kind === "setting") return record.isOn;
    return name === "multiLabel" && this.corpus.summary.multiLabel;
  }

  /**
   * @param {SettingName} name
   * @param {boolean} isOn
   */
  switchSetting(name, isOn) {
    this.#write(new Map([[settingKey(name), { kind: "setting", isOn }]]));
  }

  /**
   * Gives rows a label, as one step that can be undone. Its new classes join the list.
   * @param {Row[]} rows
   * @param {State} state
   */
  label(rows, state) {
    /** @type {Changes} */
    const changes = this.#newClasses([state.label ?? ""]);
    for (const row of rows) changes.set(row.key, this.#answer(row, state));
    this.#step(changes, rows);
  }

  /**
   * Takes over labels that are already in a file.
   * @param {Map<Row, State>} states
   */
  adopt(states) {
    const changes = this.#newClasses([...states.values()].map(({ label }) => label ?? ""));
    for (const [row, state] of states) {
      changes.set(row.key, { ...this.#answer(row, state), savedLabel: state.label });
    }
    this.#step(changes, [...states.keys()]);
  }

  /**
   * Renames a class in every row. If the new name is a class already, the two merge.
   * @param {string} oldName
   * @param {string} newName
   */
  renameClass(oldName, newName) {
    /** @param {string | null} label */
    const renamed = (label) =>
      joinLabel(splitLabel(label ?? "").map((name) => (name === oldName ? newName : name)));
    /** @type {Changes} */
    const changes = new Map([[classKey(oldName), this.#classRecord(oldName, 0, true)]]);
    if (!this.classes.includes(newName)) {
      changes.set(classKey(newName), this.#classRecord(newName, this.#orderOf(oldName)));
    }
    for (const [key, answer] of this.answers) {
      if (splitLabel(answer.label ?? "").includes(oldName)) {
        changes.set(key, { ...answer, label: renamed(answer.label) });
      }
    }
    for (const row of this.rowsByClass.get(oldName) ?? []) {
      const { label, purpose } = this.stateOf(row);
      changes.set(row.key, this.#answer(row, { label: renamed(label), purpose }));
    }
    this.#step(changes, []);
  }

  /** @param {string} name A class that no row has. */
  removeClass(name) {
    this.#step(new Map([[classKey(name), this.#classRecord(name, 0, true)]]), []);
  }

  /** @param {Map<string, Answer>} answers */
  markSaved(answers) {
    /** @type {Changes} */
    const changes = new Map();
    for (const [key, answer] of answers) {
      if (isUnsaved(answer)) changes.set(key, { ...answer, savedLabel: answer.label ?? "" });
    }
    this.#write(changes);
  }

  get canUndo() {
    return this.#history.length > 0;
  }

  /** Takes back this tab's last step, and returns its rows. What another tab did since stays. */
  undo() {
    const step = this.#history.pop();
    if (!step) return [];
    /** @type {Changes} */
    const changes = new Map();
    for (const [key, before] of step.before) {
      const now = this.store.records.get(key);
      const written = step.after.get(key);
      if (now?.kind !== "answer" || written?.kind !== "answer") {
        changes.set(key, before);
      } else if (now.label === written.label) {
        const restored = before?.kind === "answer" ? before : { ...now, label: null };
        changes.set(key, { ...restored, savedLabel: now.savedLabel });
      }
    }
    this.#write(changes);
    return step.rows;
  }

  /**
   * @param {Changes} changes
   * @param {Row[]} rows
   */
  #step(changes, rows) {
    const before = new Map([...changes.keys()].map((key) => [key, this.store.records.get(key)]));
    this.#history.push({ before, after: changes, rows });
    this.#write(changes);
  }

  /** @param {Changes} changes */
  #write(changes) {
    this.store.write(changes);
    this.#update();
  }

  /**
   * @param {Row} row
   * @param {State} state
   * @returns {Answer}
   */
  #answer(row, { label, purpose }) {
    return {
      kind: "answer",
      corpus: this.corpus.summary.corpus,
      id: row.id,
      content: row.content,
      label,
      purpose,
      knownLabel: row.known?.label ?? "",
      savedLabel: this.answers.get(row.key)?.savedLabel ?? null,
    };
  }

  /**
   * @param {string} name
   * @param {number} order
   * @returns {ClassRecord}
   */
  #classRecord(name, order, isRemoved = false) {
    return { kind: "class", corpus: this.corpus.summary.corpus, name, order, isRemoved };
  }

  /**
   * Records for the classes of these labels that are not yet listed.
   * @param {string[]} labels
   * @returns {Changes}
   */
  #newClasses(labels) {
    const names = [...new Set(labels.flatMap(splitLabel))];
    const next = Math.max(0, ...this.classes.map((name) => this.#orderOf(name))) + 1;
    return new Map(
      names
        .filter((name) => !this.classes.includes(name))
        .map((name, offset) => [classKey(name), this.#classRecord(name, next + offset)]),
    );
  }

  /**
   * The classes that explore.py was given come first, unless they were typed here.
   * @param {string} name
   */
  #orderOf(name) {
    const record = this.store.records.get(classKey(name));
    if (record?.kind === "class") return record.order;
    const given = this.corpus.summary.classes;
    return given.indexOf(name) - given.length;
  }

  #update() {
    this.#sortAnswers();
    this.#indexRows();
    this.#listClasses();
    this.dispatchEvent(new Event("change"));
  }

  /** Decides which of the folder's stored answers belong to this corpus. */
  #sortAnswers() {
    const { byKey, byId, isSampled, summary } = this.corpus;
    this.answers = new Map();
    this.foreignAnswers = new Map();
    for (const [key, answer] of this.store.records) {
      if (answer.kind !== "answer") continue;
      const row = byKey.get(key);
      if (row?.known && row.known.label !== answer.knownLabel) {
        // The labels file has changed since. It has the last word on what was saved.
        if (isUnsaved(answer)) this.answers.set(key, { ...answer, knownLabel: row.known.label });
      } else if (row || (isSampled && answer.corpus === summary.corpus && !byId.has(answer.id))) {
        this.answers.set(key, answer);
      } else if (answer.label) {
        this.foreignAnswers.set(key, answer);
      }
    }
  }

  #indexRows() {
    const { byKey, known, sheet } = this.corpus;
    const answered = [...this.answers.keys()].flatMap((key) => byKey.get(key) ?? []);
    this.rowsByClass = new Map();
    this.#checked = new Set();
    for (const row of new Set([...sheet, ...known, ...answered])) {
      const { label, purpose } = this.stateOf(row);
      if (purpose === "check" || row.purpose === "check") this.#checked.add(row.first);
      for (const name of label === NO_CLASS ? [label] : splitLabel(label ?? "")) {
        const rows = this.rowsByClass.get(name) ?? [];
        rows.push(row);
        this.rowsByClass.set(name, rows);
      }
    }
  }

  #listClasses() {
    const { summary } = this.corpus;
    const names = new Set(summary.classes);
    for (const record of this.store.records.values()) {
      if (record.kind !== "class" || record.corpus !== summary.corpus) continue;
      if (record.isRemoved) names.delete(record.name);
      else names.add(record.name);
    }
    const labels = new Set([...this.answers.values()].map(({ label }) => label ?? ""));
    for (const name of [...this.rowsByClass.keys(), ...[...labels].flatMap(splitLabel)]) {
      names.add(name);
    }
    names.delete(NO_CLASS);
    this.classes = [...names].sort((a, b) => this.#orderOf(a) - this.#orderOf(b));
  }
}
