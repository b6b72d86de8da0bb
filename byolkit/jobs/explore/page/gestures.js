// What the mouse, fingers and keys do on the map.

import { fill, find, make } from "./dom.js";
import { clusterTitle, rowFacts, rowSnippet } from "./rows.js";

/** @import { Row } from "./data.js" */
/** @import { Box, MapView, Place } from "./map.js" */
/** @import { Work } from "./work.js" */

/**
 * @typedef {object} MapHandlers
 * @property {(row: Row) => void} onRow
 * @property {(cluster: number) => void} onCluster
 * @property {(rows: Row[]) => void} onArea
 */

// In CSS pixels.
const MOUSE_REACH = 12;
const FINGER_REACH = 24;
const MIN_DRAG = 6;
const ARROW_STEP = 60;
const TIP_GAP = 14;

const ZOOM_STEP = 1.6;
const WHEEL_PIXELS_PER_E_FOLD = 400;

export class MapGestures {
  #map;
  #work;
  #handlers;
  /** @type {Map<number, Place>} The pointers that are down. */
  #pointers = new Map();
  #start = { x: 0, y: 0 };
  /** @type {"click" | "move" | "select"} What the present press has turned out to be. */
  #gesture = "click";

  /**
   * @param {MapView} map
   * @param {Work} work
   * @param {MapHandlers} handlers
   */
  constructor(map, work, handlers) {
    this.#map = map;
    this.#work = work;
    this.#handlers = handlers;
    const { canvas } = map;
    canvas.onpointerdown = (event) => this.#onDown(event);
    canvas.onpointermove = (event) => this.#onMove(event);
    canvas.onpointerup = (event) => this.#onUp(event);
    canvas.onpointercancel = (event) => this.#release(event);
    canvas.onpointerleave = () => this.#hideTip();
    canvas.onclick = (event) => this.#onClick(event);
    canvas.onkeydown = (event) => this.#onKey(event);
    canvas.onwheel = (event) => {
      event.preventDefault();
      this.#hideTip();
      map.zoomBy(Math.exp(-event.deltaY / WHEEL_PIXELS_PER_E_FOLD), placeOfEvent(event));
    };
    find("map-in").onclick = () => map.zoomBy(ZOOM_STEP);
    find("map-out").onclick = () => map.zoomBy(1 / ZOOM_STEP);
    find("map-reset").onclick = () => map.reset();
    find("map-select").onclick = () => {
      this.#isSelecting = !this.#isSelecting;
    };
  }

  get #isSelecting() {
    return find("map-select").ariaPressed === "true";
  }

  set #isSelecting(isOn) {
    find("map-select").ariaPressed = String(isOn);
    this.#map.canvas.style.cursor = isOn ? "crosshair" : "";
  }

  /** @param {PointerEvent} event */
  #onDown(event) {
    if (event.button !== 0) return;
    this.#map.canvas.setPointerCapture(event.pointerId);
    this.#start = placeOfEvent(event);
    this.#pointers.set(event.pointerId, this.#start);
    this.#gesture = this.#pointers.size > 1 ? "move" : "click";
    this.#hideTip();
  }

  /** @param {PointerEvent} event */
  #onMove(event) {
    const place = placeOfEvent(event);
    const before = this.#pointers.get(event.pointerId);
    if (!before) {
      this.#hover(place);
      return;
    }
    if (this.#gesture === "click") {
      if (distanceBetween(place, this.#start) < MIN_DRAG) return;
      this.#gesture = this.#isSelecting || event.shiftKey ? "select" : "move";
    }
    this.#pointers.set(event.pointerId, place);
    const otherFinger = [...this.#pointers].find(([id]) => id !== event.pointerId)?.[1];
    if (otherFinger) {
      const spread = distanceBetween(place, otherFinger);
      this.#map.zoomBy(spread / Math.max(distanceBetween(before, otherFinger), 1), otherFinger);
    } else if (this.#gesture === "select") {
      drawBox(boxBetween(this.#start, place));
    } else {
      this.#map.moveBy(place.x - before.x, place.y - before.y);
    }
  }

  /** @param {PointerEvent} event */
  #onUp(event) {
    if (this.#release(event) && this.#gesture === "select") {
      this.#isSelecting = false;
      this.#handlers.onArea(this.#map.rowsIn(boxBetween(this.#start, placeOfEvent(event))));
    }
  }

  /**
   * Returns whether the pointer was down.
   * @param {PointerEvent} event
   */
  #release(event) {
    find("map-box").hidden = true;
    return this.#pointers.delete(event.pointerId);
  }

  /** @param {MouseEvent} event */
  #onClick(event) {
    if (this.#gesture !== "click") return;
    const isFinger = event instanceof PointerEvent && event.pointerType === "touch";
    const cluster = this.#map.nameAt(placeOfEvent(event));
    const row = this.#map.rowAt(placeOfEvent(event), isFinger ? FINGER_REACH : MOUSE_REACH);
    if (cluster !== undefined) this.#handlers.onCluster(cluster);
    else if (row) this.#handlers.onRow(row);
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const map = this.#map;
    /** @type {Record<string, () => void>} */
    const actions = {
      ArrowLeft: () => map.moveBy(ARROW_STEP, 0),
      ArrowRight: () => map.moveBy(-ARROW_STEP, 0),
      ArrowUp: () => map.moveBy(0, ARROW_STEP),
      ArrowDown: () => map.moveBy(0, -ARROW_STEP),
      "+": () => map.zoomBy(ZOOM_STEP),
      "=": () => map.zoomBy(ZOOM_STEP),
      "-": () => map.zoomBy(1 / ZOOM_STEP),
      0: () => map.reset(),
      Enter: () => this.#handlers.onArea(map.rowsIn(map.bounds)),
    };
    const action = actions[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  /** @param {Place} place */
  #hover(place) {
    const isOnName = this.#map.nameAt(place) !== undefined;
    const row = isOnName ? null : this.#map.rowAt(place, MOUSE_REACH);
    const tip = find("map-tip");
    this.#map.canvas.classList.toggle("pointing", isOnName || row !== null);
    this.#map.ring(row);
    tip.hidden = !row;
    if (!row) return;
    fill(
      tip,
      rowSnippet(row),
      rowFacts(row, this.#work),
      !this.#work.isCheck(row) && make("div", {}, clusterTitle(this.#work.corpus, row.cluster)),
    );
    /** @type {(at: number, size: number, room: number) => number} */
    const beside = (at, size, room) =>
      at + TIP_GAP + size < room ? at + TIP_GAP : Math.max(at - TIP_GAP - size, 0);
    const { right, bottom } = this.#map.bounds;
    const x = beside(place.x, tip.offsetWidth, right);
    const y = beside(place.y, tip.offsetHeight, bottom);
    tip.style.translate = `${x}px ${y}px`;
  }

  #hideTip() {
    find("map-tip").hidden = true;
    this.#map.ring(null);
  }
}

/**
 * @param {MouseEvent} event
 * @returns {Place}
 */
function placeOfEvent(event) {
  return { x: event.offsetX, y: event.offsetY };
}

/**
 * @param {Place} a
 * @param {Place} b
 */
function distanceBetween(a, b) {
  return Math.hypot(a.x - b.x, a.y - b.y);
}

/**
 * @param {Place} a
 * @param {Place} b
 * @returns {Box}
 */
function boxBetween(a, b) {
  return {
    left: Math.min(a.x, b.x),
    top: Math.min(a.y, b.y),
    right: Math.max(a.x, b.x),
    bottom: Math.max(a.y, b.y),
  };
}

/** @param {Box} box */
function drawBox({ left, top, right, bottom }) {
  const element = find("map-box");
  element.hidden = false;
  element.style.translate = `${left}px ${top}px`;
  element.style.width = `${right - left}px`;
  element.style.height = `${bottom - top}px`;
}
