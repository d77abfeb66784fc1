// Versioned JSON records in Web Storage.

import { showMessage } from "./dom.js";

const VERSION = 1;

export class StoredRecord {
  /** `areaName` is "localStorage" or "sessionStorage". Access to either throws if the browser blocks site data. */
  constructor(areaName, name, isValid) {
    this.areaName = areaName;
    this.key = `tinychess-${name}`;
    this.isValid = isValid;
  }

  /** Null if the record is missing, damaged or of another version. */
  readValue() {
    try {
      const record = JSON.parse(window[this.areaName].getItem(this.key));
      return record.version === VERSION && this.isValid(record.value) ? record.value : null;
    } catch {
      return null;
    }
  }

  writeValue(value) {
    try {
      window[this.areaName].setItem(this.key, JSON.stringify({ version: VERSION, value }));
    } catch {
      showMessage("The browser's storage is full or blocked, so a reload will not keep this game.");
    }
  }
}
