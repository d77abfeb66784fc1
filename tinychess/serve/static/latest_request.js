// Coalesces requests to one endpoint, so that holding an arrow key builds no queue on the server.

import { postJson } from "./api.js";
import { showMessage } from "./dom.js";

export class LatestRequest {
  /** `handleResponse` is called when the response to the most recent content arrives. */
  constructor(endpoint, handleResponse) {
    this.endpoint = endpoint;
    this.handleResponse = handleResponse;
    this.key = null;
    this.isPending = false;
    this.response = null; // to the most recent content; null until it arrives
  }

  /** Content that equals the previous one is not sent again, unless that request failed. */
  setContent(content) {
    const key = JSON.stringify(content);
    if (key === this.key) return;
    Object.assign(this, { key, content, response: null });
    if (!this.isPending) this.sendRequest();
  }

  async sendRequest() {
    const { key } = this;
    this.isPending = true;
    const [result] = await Promise.allSettled([postJson(this.endpoint, this.content)]);
    this.isPending = false;
    if (key !== this.key) return this.sendRequest();
    if (result.status === "fulfilled") {
      this.response = result.value;
    } else {
      this.key = null;
      showMessage(result.reason.message);
    }
    this.handleResponse();
  }
}
