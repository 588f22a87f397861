import { failure } from "../error.js";

/** The tags tried, in order, when a reference names none. */
const DEFAULT_TAGS = "Q4_K_M Q4_K_S Q4_K Q4_0 Q4_K_XL MXFP4 Q5_K_M Q6_K Q8_0 IQ4_XS BF16 F16 FP16 F32".split(
  " ",
);
const MAX_SHARDS = 4096;
const TAG = /(^|[-._/ ])(Q|IQ|TQ|F|BF|FP|MXFP|NVFP)\d/i;
const SHARD = /-\d{5}-of-(\d{5})(?=\.gguf($|[?#]))/i;
const REPOSITORY = /^(?:(?:https:\/\/)?(?:hf|huggingface)\.co\/)?(\w[\w.-]*\/\w[\w.-]*)(?::(.+))?$/;

/** `wanted` is a quantization tag or a file name. */
export function parseRepository(reference: string): { id: string; wanted?: string } | undefined {
  const [, id, wanted] = REPOSITORY.exec(reference) ?? [];
  return id && !/\.gguf$/i.test(id) ? { id, wanted } : undefined;
}

/** All the files of the model that `name` belongs to. */
export function shards(name: string): string[] {
  const count = SHARD.exec(name)?.[1];
  if (!count || Number(count) < 1 || Number(count) > MAX_SHARDS) return [name];
  const nth = (index: number) => name.replace(SHARD, `-${String(index + 1).padStart(5, "0")}-of-${count}`);
  return Array.from({ length: Number(count) }, (_, index) => nth(index));
}

/** Vision projectors, importance matrices and draft heads sit beside models. */
function isCompanion(path: string): boolean {
  const name = path.replace(/.*\//, "");
  return /mmproj|^mtp-/i.test(name) || (/imatrix/i.test(name) && !TAG.test(path));
}

/** Picks one model's files from those of a repository, by the same rules as the `weftline` command. */
export function choose(id: string, names: string[], wanted?: string): string[] {
  const ggufs = names.filter((name) => /\.gguf$/i.test(name));
  const stem = (name: string) => name.replace(SHARD, "").slice(0, -".gguf".length);
  // Where one is both whole and split, the whole file wins.
  const models = ggufs
    .filter((name) => !isCompanion(name))
    .filter(
      (name) => !SHARD.test(name) || (shards(name)[0] === name && !ggufs.includes(`${stem(name)}.gguf`)),
    );
  if (models.length === 0) {
    throw failure("not_found", `${id} has no GGUF model; use a repository that has, often named ${id}-GGUF`);
  }
  const words = (text: string) => `-${text.toUpperCase().replace(/[./]/g, "-")}-`;
  const matching = (tag: string) =>
    [
      ggufs.filter((name) => `/${name}`.toUpperCase().endsWith(`/${tag.toUpperCase()}`)),
      models.filter((name) => words(stem(name)).replace(/-UD-/, "-UD_").endsWith(words(tag))),
      models.filter((name) => words(stem(name)).includes(words(tag))),
    ].find((fits) => fits.length > 0);
  const [model, other] =
    (wanted ? matching(wanted) : (DEFAULT_TAGS.map(matching).find(Boolean) ?? models)) ?? [];
  if (model && !other) return shards(model);
  const problem = model ? "has several models that fit" : `has no model \`${wanted}\``;
  throw failure("not_found", `${id} ${problem}; after a colon, name one of ${models.join(", ")}`);
}
