// Above the charts: how far the run has come, and what it has found so far.
import { element, refill } from "./dom.js";

const withCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("span", "code", part) : part));

export class Header {
  constructor() {
    this.unfolded = new Set();
    this.name = element("span", "name");
    this.state = element("span", "state");
    this.figures = element("div", "figures");
    this.done = element("div", "done");
    this.progress = element("div", "progress", this.done);
    this.progress.setAttribute("role", "progressbar");
    this.progress.setAttribute("aria-label", "Steps done");
    this.findings = element("div", "findings");
    const identity = element("div", "identity", element("span", "light"), element("div", "who", this.name, this.state));
    this.node = element("header", "header", element("div", "top", identity, this.figures), this.progress, this.findings);
  }

  draw(status) {
    this.node.hidden = !status;
    if (!status) return;
    this.node.dataset.status = status.status;
    this.name.textContent = status.name;
    this.state.textContent = status.detail;
    refill(this.figures, status.figures, () =>
      status.figures.map(([label, value, rest]) => {
        const node = element("div", "stat", element("span", "stat-label", label), element("span", "", element("b", "", value), rest));
        node.dataset.stat = label;
        return node;
      }),
    );
    this.progress.hidden = status.done == null;
    this.done.style.width = `${100 * status.done}%`;
    this.progress.setAttribute("aria-valuenow", Math.round(100 * (status.done ?? 0)));
    refill(this.findings, status.remarks, () => status.remarks.map((remark) => this.remark(remark)));
  }

  // The advice folds away, so that a finding does not push the charts out of sight.
  remark({ kind, severity, message, advice }) {
    const line = element(advice ? "summary" : "div", "said", element("span", "severity", severity), element("span", "message", ...withCode(message)));
    const node = element(advice ? "details" : "div", "remark", line, advice && element("div", "advice", ...withCode(advice)));
    node.dataset.severity = severity;
    node.open = this.unfolded.has(kind);
    node.addEventListener("toggle", () => this.unfolded[node.open ? "add" : "delete"](kind));
    return node;
  }
}
