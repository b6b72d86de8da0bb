// The list of classes, with a key for each and a box in which to find or add one.

import { editClasses } from "./classes.js";
import { fill, isolated, isTextBox, keyCap, make, number } from "./dom.js";
import { assignKeys, describeLabel, joinLabel, NO_CLASS, readTyped, splitLabel } from "./names.js";

/** @import { SettingName, Work } from "./work.js" */

/**
 * @typedef {object} PickerHandlers
 * @property {(label: string) => void} onPick The row is done. An empty label skips it.
 * @property {(label: string) => void} [onToggle] One of several labels was switched on or off.
 */

const DIGIT_KEYS = 10;
let pickerCount = 0;

/**
 * Lets a long name wrap after an underscore, or before a capital inside a word.
 * @param {string} name
 */
function breakable(name) {
  const pieces = name.split(/(?<=_)|(?<=\p{Ll})(?=\p{Lu})/u);
  return make("bdi", {}, ...pieces.flatMap((piece) => [piece, make("wbr")]));
}

export class Picker {
  #work;
  #handlers;
  #label = "";
  #suggestion = "";
  /** @type {string[]} What the typed text may mean. */
  #choices = [];
  /** The choice that Enter takes. While it is -1, Enter only asks. */
  #active = -1;
  #box = make("input", {
    type: "text",
    role: "combobox",
    dir: "auto",
    ariaLabel: "Find or add a class",
    ariaAutoComplete: "list",
    autocomplete: "off",
    autocapitalize: "none",
    spellcheck: false,
  });
  #question = make("p", { className: "question", role: "alert" });
  #choiceList = make("div", {
    id: `choices-${pickerCount++}`,
    role: "listbox",
    ariaLabel: "Classes",
  });
  #buttons = make("div", { className: "picker-buttons" });
  element = make(
    "div",
    { className: "picker", tabIndex: -1 },
    this.#box,
    this.#question,
    this.#choiceList,
    this.#buttons,
  );

  /**
   * @param {Work} work
   * @param {PickerHandlers} handlers
   */
  constructor(work, handlers) {
    this.#work = work;
    this.#handlers = handlers;
    this.#box.setAttribute("aria-controls", this.#choiceList.id);
    this.#box.oninput = () => this.#readBox();
    this.#box.onkeydown = (event) => this.#onBoxKey(event);
    this.#readBox();
  }

  /**
   * @param {string} label The row's label so far.
   * @param {string} suggestion What Enter accepts, or "".
   */
  show(label, suggestion) {
    this.#label = label;
    this.#suggestion = suggestion;
    this.#drawButtons();
  }

  focus() {
    this.element.focus({ preventScroll: true });
  }

  /**
   * Handles a key that was pressed outside the box.
   * @param {KeyboardEvent} event
   */
  onKey(event) {
    const isShortcut = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
    if (isShortcut || event.repeat || event.defaultPrevented || isTextBox(event.target)) return;
    const isOnButton = event.target instanceof HTMLButtonElement;
    const keyed = [...this.#keys()].find(([, key]) => key === event.key.toLowerCase())?.[0];
    if (keyed) {
      this.#choose(keyed);
    } else if (event.key === "-") {
      this.#choose(NO_CLASS);
    } else if (event.key === "Enter" && !isOnButton) {
      this.#accept();
    } else if (event.key === "/") {
      this.#box.focus();
    } else {
      // Any other character starts a name, and lands in the box.
      const isCharacter = /^(\S|Dead|Process)$/u.test(event.key);
      if (isCharacter && !this.#work.isOn("letterKeys")) this.#box.focus();
      return;
    }
    event.preventDefault();
  }

  #keys() {
    return assignKeys(this.#work.classes, this.#work.isOn("letterKeys"));
  }

  /** What Enter gives: the labels that are switched on, or else the suggestion. */
  #offered() {
    return (this.#work.isOn("multiLabel") && this.#label) || this.#suggestion;
  }

  #accept() {
    if (this.#offered()) this.#finish(this.#offered());
  }

  /** @param {string} label */
  #finish(label) {
    this.#clearBox();
    this.#handlers.onPick(label);
  }

  /**
   * @param {string} label
   * @param {boolean} wasTyped A name that is typed is only ever switched on.
   */
  #choose(label, wasTyped = false) {
    const names = splitLabel(label);
    if (!this.#work.isOn("multiLabel") || !names.length) {
      this.#finish(label);
      return;
    }
    const before = splitLabel(this.#label);
    const isSwitchedOff = before.includes(label) && !wasTyped;
    const after = isSwitchedOff ? before.filter((name) => name !== label) : [...before, ...names];
    this.#label = joinLabel(after);
    this.#clearBox();
    this.#handlers.onToggle?.(this.#label);
    this.#drawButtons();
  }

  #clearBox() {
    this.#box.value = "";
    this.#readBox();
    this.focus();
  }

  #readBox() {
    const { labels, question } = readTyped(this.#box.value, this.#work.classes);
    this.#choices = labels;
    this.#active = question ? -1 : 0;
    this.#question.textContent = question;
    this.#drawChoices();
  }

  /** @param {KeyboardEvent} event */
  #onBoxKey(event) {
    if (event.isComposing) return;
    const count = this.#choices.length;
    const choice = this.#choices[this.#active];
    if (event.key === "Escape") {
      this.#clearBox();
    } else if (event.key === "Enter" && !count) {
      this.#clearBox();
    } else if (event.key === "Enter" && choice !== undefined) {
      this.#choose(choice, true);
    } else if (count && (event.key === "Enter" || event.key === "ArrowDown")) {
      this.#active = (this.#active + 1) % count;
      this.#drawChoices();
    } else if (count && event.key === "ArrowUp") {
      this.#active = (Math.max(this.#active, 0) + count - 1) % count;
      this.#drawChoices();
    } else {
      return;
    }
    event.preventDefault();
  }

  #drawChoices() {
    const options = this.#choices.map((label, index) => {
      const isActive = index === this.#active;
      const added = splitLabel(label).filter((name) => !this.#work.classes.includes(name));
      return make(
        "div",
        {
          id: `${this.#choiceList.id}-${index}`,
          role: "option",
          ariaSelected: String(isActive),
          onclick: () => this.#choose(label, true),
        },
        isolated(describeLabel(label) || "Skip"),
        added.length > 0 && make("span", { className: "badge new" }, "new class"),
        isActive && keyCap("Enter"),
      );
    });
    fill(this.#choiceList, ...options);
    this.#choiceList.hidden = !options.length;
    this.#buttons.hidden = options.length > 0;
    this.#box.ariaExpanded = String(options.length > 0);
    this.#box.setAttribute("aria-activedescendant", options[this.#active]?.id ?? "");
    options[this.#active]?.scrollIntoView({ block: "nearest" });
  }

  #drawButtons() {
    const work = this.#work;
    const keys = this.#keys();
    const names = [...new Set([...work.classes, ...splitLabel(this.#label)])];
    const hasLetterKeys = work.isOn("letterKeys");
    const hadFocus = this.#buttons.contains(document.activeElement);
    this.#box.placeholder = `${hasLetterKeys ? "Press /" : "Type"} to find or add a class`;
    fill(
      this.#buttons,
      make("div", { className: "answers" }, this.#acceptButton(), this.#classButton(NO_CLASS, "-")),
      !names.length &&
        make(
          "p",
          { className: "soft" },
          "Type a class's name and press Enter. It then joins this list, with a key of its own.",
        ),
      make(
        "div",
        { className: "classes", role: "group", ariaLabel: "Classes" },
        ...names.map((name) => this.#classButton(name, keys.get(name) ?? "")),
      ),
      make(
        "div",
        { className: "picker-settings" },
        this.#settingBox("multiLabel", "Several labels a row"),
        (hasLetterKeys || names.length > DIGIT_KEYS) &&
          this.#settingBox("letterKeys", "Letters as keys"),
        work.classes.length > 0 &&
          make("button", { className: "link", onclick: () => this.#editClasses() }, "Edit classes"),
      ),
    );
    if (hadFocus) this.focus();
  }

  /** It keeps its room when there is nothing to accept, so that the classes never move. */
  #acceptButton() {
    const offered = this.#offered();
    const verb = offered === this.#label ? "Done: " : "Accept: ";
    return make(
      "button",
      { className: "accept", disabled: !offered, onclick: () => this.#accept() },
      offered && keyCap("Enter"),
      make("span", {}, offered ? verb : "No suggestion", breakable(describeLabel(offered))),
    );
  }

  /**
   * @param {string} name
   * @param {string} key
   */
  #classButton(name, key) {
    const isChosen = name === this.#label || splitLabel(this.#label).includes(name);
    const count = this.#work.rowsByClass.get(name)?.length ?? 0;
    return make(
      "button",
      { ariaPressed: String(isChosen), ariaKeyShortcuts: key, onclick: () => this.#choose(name) },
      key && keyCap(key),
      breakable(describeLabel(name)),
      count > 0 && make("span", { className: "count", ariaHidden: "true" }, number(count)),
    );
  }

  /**
   * @param {SettingName} name
   * @param {string} title
   */
  #settingBox(name, title) {
    const box = make("input", { type: "checkbox", checked: this.#work.isOn(name) });
    box.onchange = () => {
      this.#work.switchSetting(name, box.checked);
      this.#drawButtons();
      this.focus();
    };
    return make("label", {}, box, ` ${title}`);
  }

  #editClasses() {
    editClasses(this.#work).addEventListener("close", () => {
      this.#drawButtons();
      this.focus();
    });
  }
}
