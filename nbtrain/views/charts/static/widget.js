// The dashboard as an anywidget, redrawn from the frame that the kernel last sent.
import { Dashboard } from "./dashboard.js";
import { unpack } from "./unpack.js";

function render({ model, el }) {
  // ipywidgets resets the styles of `el` itself, so everything lives in a child.
  const holder = document.createElement("div");
  holder.className = "nbd-widget";
  const style = document.createElement("style");
  el.append(style, holder);
  const board = new Dashboard(holder);
  let request;

  // The rule goes when this view does, and the snapshot is then seen again.
  const hideSnapshot = () => (style.textContent ||= `[data-nbtrain-snapshot="${model.get("key")}"]{display:none!important}`);
  const draw = () => {
    const message = unpack(model.get("frame"));
    if (!message || model.get("report")) return;
    board.show(message);
    hideSnapshot();
  };
  const drawSoon = () => {
    cancelAnimationFrame(request);
    request = requestAnimationFrame(draw);
  };
  // When a run ends its widget's output is emptied. A page that was reloaded meanwhile misses that and
  // the report with it, so it asks for the report and shows it here.
  const askForReport = () => model.get("ended") && !model.get("report") && model.send("report");
  const showReport = () => {
    if (!model.get("report")) return;
    board.destroy();
    hideSnapshot();
    holder.replaceChildren(document.createRange().createContextualFragment(model.get("report")));
  };

  const listeners = Object.entries({ "change:frame": drawSoon, "change:ended": askForReport, "change:report": showReport });
  for (const [event, listener] of listeners) model.on(event, listener);
  draw();
  askForReport();
  showReport();
  return () => {
    for (const [event, listener] of listeners) model.off(event, listener);
    cancelAnimationFrame(request);
    board.destroy();
    style.remove();
  };
}

export default { render };
