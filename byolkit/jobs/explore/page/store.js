// Keeps work in the browser's IndexedDB, with one record for each row or class. Two tabs
// therefore never write over each other's rows.

/**
 * @typedef {object} Answer What the user said of one row.
 * @property {"answer"} kind
 * @property {string} corpus The digest of the corpus in which it was given.
 * @property {string} id
 * @property {string} content
 * @property {string | null} label "" if the row was skipped, and null if the label was taken back.
 * @property {string} purpose
 * @property {string} knownLabel The row's label in `--labels_file` at the time, or "".
 * @property {string | null} savedLabel Its label in the last saved sheet; null if it never had one.
 */

/**
 * @typedef {object} ClassRecord
 * @property {"class"} kind
 * @property {string} corpus
 * @property {string} name
 * @property {number} order Classes are listed by this, so that each keeps its key.
 * @property {boolean} isRemoved
 */

/** @typedef {{kind: "setting", isOn: boolean}} Setting */
/** @typedef {Answer | ClassRecord | Setting} StoredRecord */
/** @typedef {Map<string, StoredRecord | undefined>} Changes Undefined deletes a record. */

const TABLE = "records";

export class Store {
  /** @type {Map<string, StoredRecord>} */
  records = new Map();
  /** Called when another tab changed the records, or when the browser stopped keeping them. */
  onChange = () => {};
  #database;
  #channel;
  #writesBegun = 0;
  #writesEnded = 0;

  /**
   * @param {IDBDatabase | null} database
   * @param {string} name
   */
  constructor(database, name) {
    this.#database = database;
    this.#channel = new BroadcastChannel(name);
    this.#channel.onmessage = () => this.refresh();
    database?.addEventListener("close", () => this.#stopKeeping());
  }

  /**
   * If the browser refuses, the store works in memory alone.
   * @param {string} project
   */
  static async open(project) {
    const name = `byolkit-${project}`;
    const store = new Store(await openDatabase(name).catch(() => null), name);
    await store.refresh();
    return store;
  }

  /** Whether work outlives this tab. */
  get isKept() {
    return this.#database !== null;
  }

  get isWriting() {
    return this.#writesEnded < this.#writesBegun;
  }

  /** @param {Changes} changes */
  write(changes) {
    for (const [key, record] of changes) {
      if (record) this.records.set(key, record);
      else this.records.delete(key);
    }
    this.#writesBegun++;
    this.#persist(changes)
      .catch(() => this.#stopKeeping())
      .finally(() => this.#writesEnded++);
  }

  /** Reads what other tabs have written. */
  async refresh() {
    if (!this.#database) return;
    const writesBefore = this.#writesBegun;
    const records = await readAll(this.#database).catch(() => null);
    if (!records || !this.isKept) {
      this.#stopKeeping();
    } else if (this.#writesBegun !== writesBefore) {
      await this.refresh(); // what was read lacks this tab's newest write
    } else {
      this.records = records;
      this.onChange();
    }
  }

  /** @param {Changes} changes */
  async #persist(changes) {
    if (!this.#database) return;
    const transaction = this.#database.transaction(TABLE, "readwrite");
    const table = transaction.objectStore(TABLE);
    for (const [key, record] of changes) {
      if (record) table.put({ key, record });
      else table.delete(key);
    }
    transaction.commit(); // at once, in case the tab is about to close
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = reject;
    });
    this.#channel.postMessage("changed");
  }

  #stopKeeping() {
    this.#database = null;
    this.onChange();
  }
}

/** @param {string} name */
async function openDatabase(name) {
  const request = indexedDB.open(name, 1);
  request.onupgradeneeded = () => request.result.createObjectStore(TABLE, { keyPath: "key" });
  return resultOf(request);
}

/** @param {IDBDatabase} database */
async function readAll(database) {
  /** @type {{key: string, record: StoredRecord}[]} */
  const stored = await resultOf(database.transaction(TABLE).objectStore(TABLE).getAll());
  return new Map(stored.map(({ key, record }) => [key, record]));
}

/**
 * @template Result
 * @param {IDBRequest<Result>} request
 * @returns {Promise<Result>}
 */
function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
