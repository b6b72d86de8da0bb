// A row of tabs, as screen readers and keyboards expect one.

import { make } from "./dom.js";

/**
 * @typedef {object} Tab
 * @property {import("./dom.js").Child[]} title
 * @property {HTMLElement} panel Several tabs may share one.
 * @property {(byArrow: boolean) => void} onShow
 */

/**
 * Returns a function that shows the tab with a given index.
 * @param {HTMLElement} list
 * @param {Tab[]} tabs
 */
export function makeTabs(list, tabs) {
  const buttons = tabs.map((tab, index) => {
    const button = make("button", { id: `${list.id}-${index}`, role: "tab" }, ...tab.title);
    button.setAttribute("aria-controls", tab.panel.id);
    button.onclick = () => show(index);
    button.onkeydown = (event) => {
      if (event.key !== "ArrowLeft" && event.key !== "ArrowRight") return;
      event.stopPropagation();
      const next = (index + (event.key === "ArrowLeft" ? -1 : 1) + tabs.length) % tabs.length;
      show(next, true);
      buttons[next]?.focus();
    };
    return button;
  });

  /** @param {number} chosen */
  function show(chosen, byArrow = false) {
    for (const [index, button] of buttons.entries()) {
      button.ariaSelected = String(index === chosen);
      button.tabIndex = index === chosen ? 0 : -1;
    }
    const shown = tabs[chosen];
    for (const tab of tabs) tab.panel.hidden = tab.panel !== shown?.panel;
    shown?.panel.setAttribute("aria-labelledby", `${list.id}-${chosen}`);
    shown?.onShow(byArrow);
  }

  list.replaceChildren(...buttons);
  return show;
}
