import { type LoadProgress, type Model, Weftline } from "weftline";
import { byId, element, explain, onSubmit, size } from "../../server/page/dom.js";
import { loadOptions } from "./settings.js";

const PRESETS = [
  { name: "SmolLM2 135M", about: "Tiny and instant", source: "bartowski/SmolLM2-135M-Instruct-GGUF:Q8_0" },
  { name: "Qwen3 0.6B", about: "Thinks before it answers", source: "Qwen/Qwen3-0.6B-GGUF:Q8_0" },
  { name: "Llama 3.2 1B", about: "Best with a GPU", source: "bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M" },
];

type OnLoad = (model: Model, warning: string) => void;

/** Sets up the model picker, and returns a function that renders its choices again. */
export function setUpPicker(onLoad: OnLoad): () => Promise<void> {
  onSubmit(byId("address"), ({ source = "" }) => load(source.trim(), onLoad));
  const files = byId<HTMLInputElement>("files");
  files.onchange = () => {
    load([...(files.files ?? [])], onLoad);
    files.value = "";
  };
  for (const type of ["dragover", "dragleave", "drop"] as const) {
    addEventListener(type, (event) => {
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
      const isChoosing = !byId("picker").hidden && !byId("choices").hidden;
      if (type === "drop" && isChoosing) load([...(event.dataTransfer?.files ?? [])], onLoad);
    });
  }

  return async () => {
    const cached = await Weftline.cache.list();
    const others = cached.filter(({ source }) => !PRESETS.some((preset) => preset.source === source));
    const choices = [
      ...PRESETS,
      ...others.map(({ source }) => ({ name: shortName(source), about: "", source })),
    ];
    const cards = choices.map(({ name, about, source }) => {
      const entry = cached.find((entry) => entry.source === source);
      const note =
        entry && `${entry.stored < entry.size ? "Partly downloaded" : "Downloaded"} · ${size(entry.size)}`;
      const onclick = () => load(source, onLoad);
      return element(
        "button",
        { className: "card preset", onclick },
        name,
        element("small", {}, note ?? about),
      );
    });
    byId("presets").replaceChildren(...cards);
  };
}

const shortName = (source: string) => source.replace(/\?.*/, "").replace(/.*\//, "");

async function load(source: string | File[], onLoad: OnLoad): Promise<void> {
  if (source.length === 0) return;
  const bar = byId<HTMLProgressElement>("progress");
  const state = byId("loading-state");
  const controller = new AbortController();
  const show = (isLoading: boolean) => {
    byId("loading").hidden = !isLoading;
    byId("choices").hidden = isLoading;
  };
  const onProgress = ({ phase, done, total }: LoadProgress) => {
    bar.value = done / total;
    const isReady = phase === "upload" && done === total;
    const verb = phase === "download" ? "Downloading" : "Loading";
    state.textContent = isReady ? "Preparing the device…" : `${verb} ${size(done)} of ${size(total)}`;
  };
  let warning = "";
  const onWarning = (message: string) => {
    warning = explain(new Error(message));
  };

  byId("loading-name").textContent = typeof source === "string" ? shortName(source) : (source[0]?.name ?? "");
  byId("cancel").onclick = () => controller.abort();
  byId("load-error").textContent = "";
  state.textContent = "Reading the header…";
  bar.removeAttribute("value");
  show(true);
  try {
    const model = await Weftline.load(source, {
      ...loadOptions(),
      signal: controller.signal,
      onProgress,
      onWarning,
    });
    onLoad(model, warning);
  } catch (error) {
    byId("load-error").textContent = explain(error);
  }
  show(false);
}
