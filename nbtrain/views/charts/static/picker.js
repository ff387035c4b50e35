// The search box and the list through which folded charts are opened.
import { button, element, press, refill } from "./dom.js";

const LISTED = 30;

export class Picker {
  constructor(opened, onChange) {
    this.opened = opened;
    this.onChange = onChange;
    this.search = element("input", "search");
    Object.assign(this.search, { type: "search", placeholder: "Find a chart" });
    this.search.setAttribute("aria-label", "Find a chart");
    this.search.addEventListener("input", () => this.draw(this.panels));
    this.list = element("span", "choices");
    this.node = element("div", "picker", element("span", "", "More charts"), this.search, this.list);
    // Keeps JupyterLab from reading what is typed as its own shortcuts.
    this.node.dataset.lmSuppressShortcuts = "true";
  }

  shows(panel) {
    return !panel.folded || this.opened.has(panel.key);
  }

  draw(panels) {
    this.panels = panels;
    const folded = panels.filter((panel) => panel.folded);
    this.node.hidden = !folded.length;
    this.search.hidden = folded.length <= 8;
    const wanted = this.search.value.trim().toLowerCase();
    const names = (panel) => [panel.title, ...panel.lines.map((line) => line.label)];
    const found = folded.filter((panel) => names(panel).some((name) => name.toLowerCase().includes(wanted)));
    const room = wanted ? LISTED : 8;
    const listed = found.filter((panel, index) => index < room || this.opened.has(panel.key));
    const choices = listed.map(({ key, title }) => [key, title, this.opened.has(key)]);
    const rest = !found.length ? "No chart has that name" : found.length > listed.length ? `and ${found.length - listed.length} more` : "";
    refill(this.list, [choices, rest], () => [
      ...choices.map(([key, title, open]) => {
        const choice = button(title, open ? "Close this chart" : "Open this chart", () => {
          if (!this.opened.delete(key)) this.opened.add(key);
          this.onChange();
        });
        press(choice, open);
        return choice;
      }),
      rest,
    ]);
  }
}
