// The dialog that takes pasted text or a file. After an error it stays open, with the text intact.

import { getElement } from "./dom.js";

/** `importGames` is an async function of a Blob. */
export function connectImportDialog(importGames) {
  const dialog = getElement("import-dialog");
  const form = getElement("import-form");
  const textArea = getElement("import-text");
  const fileInput = getElement("import-file");
  const errorLine = getElement("import-error");

  async function submitBlob(blob) {
    errorLine.textContent = "";
    form.ariaBusy = true;
    try {
      await importGames(blob);
      dialog.close();
    } catch (error) {
      errorLine.textContent = error.message;
    } finally {
      form.ariaBusy = false;
    }
  }

  function openDialog() {
    errorLine.textContent = "";
    dialog.showModal();
    textArea.select();
  }

  getElement("open-import").addEventListener("click", openDialog);
  getElement("cancel-import").addEventListener("click", () => dialog.close());
  getElement("choose-file").addEventListener("click", () => fileInput.click());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submitBlob(new Blob([textArea.value]));
  });
  textArea.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  fileInput.addEventListener("change", async () => {
    if (fileInput.files.length) await submitBlob(fileInput.files[0]);
    fileInput.value = ""; // so that choosing the same file again fires `change`
  });
  document.addEventListener("paste", (event) => {
    const isEditing = event.target.closest?.("input, textarea, dialog");
    if (isEditing || getElement("analysis").hidden) return;
    event.preventDefault();
    textArea.value = event.clipboardData.getData("text");
    openDialog();
    form.requestSubmit();
  });
}
