import { type EngineOptions, Weftline } from "weftline";
import { byId, element, fields, size } from "../../server/page/dom.js";
import { optionalNumber, rememberSettings } from "../../server/page/settings.js";

const form = byId<HTMLFormElement>("settings-form");

export function loadOptions(): EngineOptions {
  const { backend, precision, context } = fields(form);
  return { backend, precision: precision || undefined, context: optionalNumber(context) } as EngineOptions;
}

/** Sets up the settings dialog. `onCacheChange` is called after downloads have been removed. */
export function setUpSettings(onCacheChange: () => void): void {
  const showCache = async () => {
    const rows = (await Weftline.cache.list()).map(({ source, stored, size: total }) => {
      const remove = element("button", { type: "button", className: "quiet" }, "Remove");
      remove.onclick = () => Weftline.cache.remove(source).then(changed);
      const amount = stored < total ? `${size(stored)} of ${size(total)}` : size(total);
      return element(
        "div",
        { className: "row" },
        element("span", {}, source),
        element("small", {}, amount),
        remove,
      );
    });
    byId("cached").replaceChildren(
      ...(rows.length > 0 ? rows : [element("small", {}, "Nothing is stored.")]),
    );
  };
  const changed = () => showCache().then(onCacheChange);
  byId("clear-cache").onclick = () => Weftline.cache.clear().then(changed);
  byId("open-settings").onclick = () => {
    byId<HTMLDialogElement>("settings").showModal();
    showCache();
  };
  rememberSettings();
}
