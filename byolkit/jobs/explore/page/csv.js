// CSV files: written as embedding/sheets.py does, and read as spreadsheets save them.

/** Python's `str.isspace`, which is not quite JavaScript's `\s`. */
const SPACE = "[\\p{White_Space}\\x1c-\\x1f]*";
const FORMULA = new RegExp(`^(${SPACE}[=+\\-@]|[\\t\\r])`, "u");
const DIGIT = "\\p{Nd}";
const MANTISSA = `(${DIGIT}+\\.?|${DIGIT}*[.,]${DIGIT}+)`;
const NUMBER = new RegExp(`^${SPACE}[+\\-−]?${MANTISSA}([eE][+\\-]?${DIGIT}+)?${SPACE}$`, "u");

/**
 * A spreadsheet would run `=1+1`; an apostrophe stops that. The twin of readers/labels.py's.
 * @param {string} cell
 */
function guarded(cell) {
  const rest = cell.replace(/^'+/, "");
  return FORMULA.test(rest) && !NUMBER.test(rest) ? `'${cell}` : cell;
}

/** @param {string} cell */
function unguarded(cell) {
  return cell.startsWith("'") && guarded(cell.slice(1)) === cell ? cell.slice(1) : cell;
}

/**
 * The byte order mark keeps Excel from garbling the texts.
 * @param {string[][]} rows
 */
export function formatCsv(rows) {
  /** @param {string} cell */
  const quoted = (cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = rows.map((cells) => `${cells.map(guarded).map(quoted).join(",")}\r\n`);
  return `\ufeff${lines.join("")}`;
}

/**
 * The rows of a file, with its encoding and its separator found out.
 * @param {Uint8Array} bytes
 */
export function parseCsv(bytes) {
  const decoded = decodeText(bytes);
  const declared = /^sep=(.)\r?\n/.exec(decoded); // Excel's way to name the separator
  const text = decoded.slice(declared?.[0].length ?? 0);
  const separator = declared?.[1] ?? /[,;\t]/.exec(text)?.[0] ?? ",";
  /** @type {string[][]} */
  const rows = [];
  /** @type {string[]} */
  let cells = [];
  let at = 0;
  while (at <= text.length) {
    const { cell, end } = readCell(text, at, separator);
    cells.push(unguarded(cell));
    if (text[end] !== separator) {
      if (cells.some(Boolean)) rows.push(cells);
      cells = [];
    }
    at = end + 1;
  }
  return rows;
}

/**
 * The cell that begins at `start`, and the place of the separator or line break that ends it.
 * @param {string} text
 * @param {number} start
 * @param {string} separator
 */
function readCell(text, start, separator) {
  let quotedPart = "";
  let rest = start;
  if (text[start] === '"') {
    let close = text.indexOf('"', start + 1);
    while (close >= 0 && text[close + 1] === '"') close = text.indexOf('"', close + 2);
    if (close >= 0) {
      quotedPart = text.slice(start + 1, close).replaceAll('""', '"');
      rest = close + 1;
    }
  }
  const enders = `${separator}\r\n`;
  let end = rest;
  while (end < text.length && !enders.includes(text.charAt(end))) end++;
  return { cell: quotedPart + text.slice(rest, end), end };
}

/** @param {Uint8Array} bytes */
function decodeText(bytes) {
  if (bytes[0] === 0xff && bytes[1] === 0xfe) return new TextDecoder("utf-16le").decode(bytes);
  if (bytes[0] === 0xfe && bytes[1] === 0xff) return new TextDecoder("utf-16be").decode(bytes);
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    return new TextDecoder("windows-1252").decode(bytes); // Excel's plain "CSV"
  }
}
