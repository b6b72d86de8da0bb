// The buttons that save and open a sheet, and what the page says about unsaved work.

import { formatCsv, parseCsv } from "./csv.js";
import { counted, fill, find, findAs, make, number, openDialog } from "./dom.js";
import { filledRows, matchSheet, sheetRows, sheetTable } from "./sheets.js";
import { isUnsaved } from "./work.js";

/** @import { SheetRow } from "./sheets.js" */
/** @import { Work } from "./work.js" */

const DOWNLOAD_MILLISECONDS = 60_000;

/** @param {Work} work */
export function setUpSaving(work) {
  const fileInput = findAs("sheet-file", HTMLInputElement);
  find("save").onclick = () => saveSheet(work);
  find("open").onclick = () => fileInput.click();
  fileInput.onchange = async () => {
    const file = fileInput.files?.[0];
    if (file) openSheet(work, file.name, new Uint8Array(await file.arrayBuffer()));
    fileInput.value = ""; // so that the same file can be opened again
  };
  addEventListener("beforeunload", (event) => {
    const wouldBeLost = work.store.isKept ? work.store.isWriting : unsavedCount(work) > 0;
    if (wouldBeLost) event.preventDefault();
  });
  work.addEventListener("change", () => showSaveState(work));
  showSaveState(work);
}

/** @param {Work} work */
export async function saveSheet(work) {
  await work.store.refresh();
  const { summary, hasAllKnown } = work.corpus;
  const rows = sheetRows(work);
  const labelled = rows.filter((row) => row.label);
  download(summary.sheetName, rows, summary.hasImages);
  work.markSaved(work.answers);

  const checks = labelled.filter((row) => row.purpose === "check").length;
  const isMulti = labelled.some((row) => row.label?.includes("|"));
  const flags = `--labels_file FOLDER${isMulti ? " --multi_label" : ""}`;
  openDialog(
    "Sheet saved",
    paragraph(
      `Your browser is downloading ${summary.sheetName}, with ` +
        `${counted(labelled.length, "labelled row")}, ${number(checks)} of them check rows.`,
    ),
    !hasAllKnown &&
      paragraph("Not all earlier labels fitted into this page, so keep their file too."),
    paragraph("Move it into this report's folder. Then give that folder to the next script:"),
    make("pre", {}, `classify.py ${flags} ...\nexplore.py  ${flags} ...`),
  );
}

/**
 * @param {string} name
 * @param {SheetRow[]} rows
 * @param {boolean} hasImages
 */
function download(name, rows, hasImages) {
  const file = new Blob([formatCsv(sheetTable(rows, hasImages))], { type: "text/csv" });
  const url = URL.createObjectURL(file);
  make("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), DOWNLOAD_MILLISECONDS);
}

/**
 * @param {Work} work
 * @param {string} name
 * @param {Uint8Array} bytes
 */
function openSheet(work, name, bytes) {
  /** @param {string} reason */
  const refuse = (reason) => openDialog("Nothing was opened", paragraph(reason));
  const filled = filledRows(parseCsv(bytes));
  if (!filled) {
    refuse(`${name} is no CSV file with the columns "label" and "text" or "path".`);
    return;
  }
  const { states, missing, kept } = matchSheet(filled, work);
  if (!filled.length) {
    refuse(`No row of ${name} has a label.`);
  } else if (missing === filled.length) {
    refuse(`No labelled row of ${name} is in this report. Is it another corpus's sheet?`);
  } else {
    work.adopt(states);
    openDialog(
      "Sheet opened",
      paragraph(`Took ${counted(states.size, "label")} from ${name}.`),
      kept > 0 && paragraph(`Kept your unsaved label instead for ${counted(kept, "row")}.`),
      missing > 0 &&
        paragraph(
          `Left out ${counted(missing, "labelled row")} that this report does not hold. ` +
            "Keep the file, since a sheet that you save here will lack them.",
        ),
    );
  }
}

/** @param {Work} work */
function unsavedCount(work) {
  return [...work.answers.values()].filter(isUnsaved).length;
}

/** @param {Work} work */
function showSaveState(work) {
  const unsaved = unsavedCount(work);
  const wasSaved = [...work.answers.values()].some((answer) => answer.savedLabel !== null);
  const calm = wasSaved ? "All labels are saved" : "";
  find("save-state").textContent = unsaved ? `${counted(unsaved, "label")} not saved yet` : calm;
  find("save-state").classList.toggle("unsaved", unsaved > 0);
  find("save").classList.toggle("primary", unsaved > 0);
  fill(
    find("notices"),
    !work.store.isKept &&
      notice("This browser does not keep your labels. Save the sheet before you close the tab."),
    foreignNotice(work),
  );
}

/**
 * Offers unsaved labels whose rows this report lacks as a file of their own.
 * @param {Work} work
 */
function foreignNotice(work) {
  const answers = work.foreignAnswers;
  const unsaved = [...answers.values()].filter(isUnsaved).length;
  if (!unsaved) return null;
  const save = () => {
    download("earlier_labels.csv", [...answers.values()], work.corpus.summary.hasImages);
    work.markSaved(answers);
  };
  return notice(
    `An earlier report in this folder has ${counted(unsaved, "unsaved label")} ` +
      "for rows that are not in this one. ",
    make("button", { onclick: save }, "Save them separately"),
  );
}

/** @param {import("./dom.js").Child[]} children */
function notice(...children) {
  return make("p", { className: "notice" }, ...children);
}

/** @param {string} text */
function paragraph(text) {
  return make("p", {}, text);
}
