import type { Model } from "weftline";
import { resetChat, setUpChat } from "../../server/page/chat.js";
import { byId } from "../../server/page/dom.js";
import { resetBenchmark, setUpBenchmark } from "./benchmark.js";
import { setUpDecide } from "./decide.js";
import { setUpPicker } from "./picker.js";
import { setUpSettings } from "./settings.js";

let current: Model | undefined;

function model(): Model {
  if (!current) throw new Error("no model is loaded");
  return current;
}

function show(next?: Model, warning = ""): void {
  resetChat();
  resetBenchmark();
  byId("decision").replaceChildren();
  current?.dispose();
  current = next;
  byId("picker").hidden = Boolean(next);
  byId("workspace").hidden = byId("current").hidden = !next;
  if (!next) return void renderChoices();
  const fallback = next.fallbackReason && `On the CPU, since ${next.fallbackReason}.`;
  byId("current").textContent = `${next.name} ▾`;
  byId("device").textContent = next.device.name;
  byId("notice").textContent = [fallback, warning].filter(Boolean).join(" ");
  byId("prompt").focus();
}

const renderChoices = setUpPicker(show);
setUpSettings(renderChoices);
setUpChat((request, signal) => model().chat.completions.create(request, { signal }));
setUpDecide(model);
setUpBenchmark(model);
byId("current").onclick = () => show();

const tabs = [...document.querySelectorAll<HTMLElement>("[role=tab]")];
for (const chosen of tabs) {
  chosen.onclick = () => {
    for (const tab of tabs) {
      tab.ariaSelected = String(tab === chosen);
      byId(tab.getAttribute("aria-controls") ?? "").hidden = tab !== chosen;
    }
  };
}
show();
