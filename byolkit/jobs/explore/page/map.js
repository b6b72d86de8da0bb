// Draws the map, and knows what lies where on it. Places are in CSS pixels.

import { groupBy } from "./data.js";
import { find, findAs } from "./dom.js";
import { clusterColour, darkScheme } from "./rows.js";

/** @import { Corpus, Row } from "./data.js" */

/** @typedef {{x: number, y: number}} Place */
/** @typedef {{left: number, top: number, right: number, bottom: number}} Box */

const MARGIN = 30;
const TOOLS_HEIGHT = 36; // kept free under the map
const MAX_ZOOM = 200;
/** With more rows in view than this, squares stand in for circles, which are slow to draw. */
const MAX_CIRCLES = 15_000;
const NAME_HEIGHT = 16;
const WORDS_PER_NAME = 2;

/**
 * @param {Box} box
 * @param {Place} place
 */
function isInBox(box, { x, y }) {
  return box.left <= x && x <= box.right && box.top <= y && y <= box.bottom;
}

export class MapView {
  canvas = findAs("map", HTMLCanvasElement);
  #corpus;
  #width = 0;
  #height = 0;
  #zoom = 1;
  #shift = { x: 0, y: 0 };
  /** @type {Set<Row> | null} The other rows fade, and cannot be pointed at. */
  #highlighted = null;
  /** @type {{cluster: number, box: Box}[]} */
  #names = [];
  #isDrawPending = false;

  /** @param {Corpus} corpus */
  constructor(corpus) {
    this.#corpus = corpus;
    new ResizeObserver(() => this.#resize()).observe(this.canvas);
    darkScheme.addEventListener("change", () => this.#redraw());
  }

  /** @returns {Box} */
  get bounds() {
    return { left: 0, top: 0, right: this.#width, bottom: this.#height };
  }

  /** @param {Row[] | null} rows */
  highlight(rows) {
    this.#highlighted = rows && new Set(rows);
    find("map-tip").hidden = true; // its row may have faded
    this.#redraw();
  }

  /** @param {Row | null} row */
  ring(row) {
    const ring = find("map-ring");
    ring.hidden = !row || row.cluster < 0;
    if (!row) return;
    const { x, y } = this.#placeOf(row);
    ring.style.translate = `${x}px ${y}px`;
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  moveBy(x, y) {
    // The map's edge may come as far as the middle, so that it is never lost.
    /** @type {(shift: number, size: number) => number} */
    const limited = (shift, size) =>
      Math.min(Math.max(shift, size / 2 - size * this.#zoom), size / 2);
    this.#shift = {
      x: limited(this.#shift.x + x, this.#width),
      y: limited(this.#shift.y + y, this.#height),
    };
    this.ring(null);
    this.#redraw();
  }

  /**
   * @param {number} factor
   * @param {Place} around The place that stays where it is.
   */
  zoomBy(factor, around = { x: this.#width / 2, y: this.#height / 2 }) {
    const zoom = Math.min(Math.max(this.#zoom * factor, 1), MAX_ZOOM);
    const growth = zoom / this.#zoom - 1;
    this.#zoom = zoom;
    if (zoom === 1) this.reset();
    else this.moveBy((this.#shift.x - around.x) * growth, (this.#shift.y - around.y) * growth);
  }

  reset() {
    this.#zoom = 1;
    this.#shift = { x: 0, y: 0 };
    this.moveBy(0, 0);
  }

  /**
   * The cluster whose name is written at a place.
   * @param {Place} place
   */
  nameAt(place) {
    return this.#names.find(({ box }) => isInBox(box, place))?.cluster;
  }

  /**
   * @param {Place} place
   * @param {number} reach
   */
  rowAt(place, reach) {
    /** @type {Row | null} */
    let nearest = null;
    let least = reach ** 2;
    for (const row of this.#highlighted ?? this.#corpus.points) {
      const { x, y } = this.#placeOf(row);
      const squared = (x - place.x) ** 2 + (y - place.y) ** 2;
      if (squared < least && row.cluster >= 0) {
        nearest = row;
        least = squared;
      }
    }
    return nearest;
  }

  /** @param {Box} box */
  rowsIn(box) {
    return this.#corpus.points.filter((row) => isInBox(box, this.#placeOf(row)));
  }

  /**
   * @param {Row} row
   * @returns {Place}
   */
  #placeOf(row) {
    return {
      x: (MARGIN + row.x * (this.#width - 2 * MARGIN)) * this.#zoom + this.#shift.x,
      y: (MARGIN + row.y * (this.#height - 2 * MARGIN - TOOLS_HEIGHT)) * this.#zoom + this.#shift.y,
    };
  }

  #resize() {
    if (!this.canvas.clientWidth) return; // the other view is showing
    this.#width = this.canvas.clientWidth;
    this.#height = this.canvas.clientHeight;
    this.#draw();
  }

  #redraw() {
    if (this.#isDrawPending) return;
    this.#isDrawPending = true;
    requestAnimationFrame(() => {
      this.#isDrawPending = false;
      this.#draw();
    });
  }

  #draw() {
    const pen = this.canvas.getContext("2d");
    if (!pen) return;
    this.canvas.width = this.#width * devicePixelRatio; // which also clears it
    this.canvas.height = this.#height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    const highlighted = this.#highlighted;
    const inView = this.rowsIn(this.bounds);
    const radius = this.#radiusFor(inView.length);
    if (highlighted) {
      const shown = inView.filter((row) => highlighted.has(row));
      const faded = inView.filter((row) => !highlighted.has(row));
      this.#drawRows(pen, faded, radius, 0.09);
      this.#drawRows(pen, shown, Math.min(this.#radiusFor(shown.length), 1.5 * radius + 1), 0.9);
    } else {
      this.#drawRows(pen, inView, radius, 0.75);
    }
    this.#drawNames(pen);
  }

  /**
   * Dots shrink as they crowd.
   * @param {number} count
   */
  #radiusFor(count) {
    const spacing = Math.sqrt((this.#width * this.#height) / count);
    return Math.min(Math.max(spacing / 4, 0.8), 5);
  }

  /**
   * @param {CanvasRenderingContext2D} pen
   * @param {Row[]} rows
   * @param {number} radius
   * @param {number} opacity
   */
  #drawRows(pen, rows, radius, opacity) {
    pen.globalAlpha = opacity;
    // Setting the colour is slow, so it is set once for each cluster.
    for (const [cluster, members] of groupBy(rows, (row) => row.cluster)) {
      pen.fillStyle = clusterColour(cluster);
      for (const row of members) {
        const { x, y } = this.#placeOf(row);
        if (rows.length > MAX_CIRCLES) {
          pen.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
        } else {
          pen.beginPath();
          pen.arc(x, y, radius, 0, 2 * Math.PI);
          pen.fill();
        }
      }
    }
  }

  /**
   * A name stands at its cluster's most typical row, unless a larger cluster's is in the way.
   * @param {CanvasRenderingContext2D} pen
   */
  #drawNames(pen) {
    const style = getComputedStyle(this.canvas);
    pen.globalAlpha = 1;
    pen.font = `500 12px ${style.fontFamily}`;
    pen.textAlign = "center";
    pen.textBaseline = "middle";
    pen.lineJoin = "round";
    pen.lineWidth = 3;
    pen.strokeStyle = style.backgroundColor;
    pen.fillStyle = style.color;
    this.#names = [];
    for (const [cluster, { name }] of this.#corpus.summary.clusters.entries()) {
      const members = this.#corpus.byCluster.get(cluster) ?? [];
      const typical = members.find((row) => this.#highlighted?.has(row) ?? true);
      if (!typical || !isInBox(this.bounds, this.#placeOf(typical))) continue;
      const text = name.split(", ").slice(0, WORDS_PER_NAME).join(", ");
      const half = pen.measureText(text).width / 2 + 4;
      const place = this.#placeOf(typical);
      const x = Math.min(Math.max(place.x, half), this.#width - half);
      const y = place.y - NAME_HEIGHT; // above the row, which so stays within reach
      const top = y - NAME_HEIGHT / 2;
      const box = { left: x - half, right: x + half, top, bottom: top + NAME_HEIGHT };
      if (this.#names.some((other) => overlap(box, other.box))) continue;
      this.#names.push({ cluster, box });
      pen.strokeText(text, x, y);
      pen.fillText(text, x, y);
    }
  }
}

/**
 * @param {Box} a
 * @param {Box} b
 */
function overlap(a, b) {
  return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
}
