import { describe, failure, toFailure, WeftlineError } from "../error.js";
import type { Bytes } from "../files/bytes.js";
import { find, join, type Source, sizeOf } from "../files/find.js";
import * as core from "../generated/core.js";
import type { Facts, LoadEvent, LoadOrder, Order } from "../link/protocol.js";
import type { Device, EngineOptions, Inspection, LoadProgress } from "../types/options.js";
import { pause, start, whenAborted } from "./runtime.js";
import type { Loan } from "./scope.js";

const PROGRESS_MS = 50;

/** One inspection or load. */
export class Opening {
  /** How many of the files are the model's own. The rest are its draft's. */
  private ownFiles = 0;

  constructor(
    private readonly loan: Loan,
    private readonly signal: AbortSignal,
  ) {}

  async inspect(order: Order): Promise<Inspection> {
    const { files, download } = await this.find(order);
    const known = { size: sizeOf(files), cached: !download };
    try {
      const { error, ...found } = await this.readHeaders(files, order.engine);
      if (error)
        return { ...known, ...found, supported: true, fits: false, reason: toFailure(error).message };
      return { ...known, ...this.named(found), supported: true, fits: true };
    } catch (thrown) {
      const { code, message } = toFailure(thrown);
      if (code !== "unsupported_model") throw thrown;
      return { ...known, supported: false, fits: false, reason: message };
    }
  }

  async load(order: LoadOrder, emit: (event: LoadEvent) => void): Promise<[core.Model, Facts]> {
    let { files, download } = await this.find(order);
    const heads = await this.readHeads(order);
    if (download) {
      // A model that cannot run here is refused before its weights are fetched.
      const { error } = await this.readHeaders(files, order.engine);
      if (error) throw error;
      files = await download({ progress: reporter("download", emit), warn: (warning) => emit({ warning }) });
    }
    const [model, facts] = await this.open(files, order.engine, emit);
    try {
      for (const file of files) await file.verify?.();
      if (order.profile) model.setProfile(order.profile);
      for (const [name, bytes] of heads) model.addHead(name, bytes);
      return [model, facts];
    } catch (error) {
      model.free();
      throw error;
    }
  }

  private async open(
    files: Bytes[],
    engine: EngineOptions,
    emit: (event: LoadEvent) => void,
  ): Promise<[core.Model, Facts]> {
    const [progress, stop] = [reporter("upload", emit), whenAborted(this.signal)];
    const model: core.Model = await this.reading(files, (files) =>
      core.open(files, this.ownFiles, JSON.stringify(engine), progress, pause, stop),
    );
    const facts: Facts = this.named(JSON.parse(model.describe()));
    if (facts.device.backend === "cpu") {
      this.loan.destroyDevices();
      return [model, facts];
    }
    try {
      // A browser reports a shader or buffer that it refused only once a step uses it.
      const trial = { prompt: [0], max_tokens: 2, ignore_eos: true };
      await model.call("complete", JSON.stringify(trial), () => {}, stop);
      return [model, facts];
    } catch (thrown) {
      model.free();
      const { code, message } = toFailure(thrown);
      if (code === "aborted" || (engine.backend ?? "auto") !== "auto") throw thrown;
      const [onCpu, found] = await this.open(files, { ...engine, backend: "cpu" }, emit);
      return [onCpu, { ...found, fallbackReason: `the GPU cannot run this model: ${message}` }];
    }
  }

  private async find({ source, draft, fetching, engine }: Order) {
    await start();
    core.checkOptions(JSON.stringify(engine));
    const found = await find(source, fetching, this.signal);
    this.ownFiles = found.files.length;
    return draft ? join(found, await find(draft, fetching, this.signal)) : found;
  }

  private async readHeaders(files: Bytes[], engine: EngineOptions) {
    const inspect = (files: Bytes[]) =>
      core.inspect(files, this.ownFiles, JSON.stringify(engine), whenAborted(this.signal));
    return JSON.parse(await this.reading(files, inspect).finally(() => this.loan.destroyDevices()));
  }

  private readHeads({ heads, fetching }: LoadOrder) {
    const read = async ([name, source]: [string, Source]) => {
      const { files, download } = await find(source, fetching, this.signal);
      const [file] = (await download?.({ progress() {}, warn() {} })) ?? files;
      return [name, (await file?.read(0, file.size)) ?? new Uint8Array()] as const;
    };
    return Promise.all(Object.entries(heads).map(read));
  }

  /** Lends Rust the files and the GPU. If a read fails, its own error is the one that is thrown. */
  private async reading<T>(files: Bytes[], use: (files: Bytes[]) => Promise<T>): Promise<T> {
    let cause: WeftlineError | undefined;
    const failed = (error: unknown) => {
      const message = `the model cannot be read (${describe(error)}); load it again`;
      cause = error instanceof WeftlineError ? error : failure("read_failed", message);
      throw cause;
    };
    const watch = (file: Bytes): Bytes => ({
      ...file,
      read: (from, to) => file.read(from, to).catch(failed),
    });
    return this.loan.during(() => use(files.map(watch))).catch((error) => Promise.reject(cause ?? error));
  }

  /** Chrome hides the adapter's description, which is all that wgpu reads. */
  private named<T extends { device: Device & { fallbackReason: string | null } }>(found: T) {
    const { backend, name, fallbackReason } = found.device;
    const isBetterKnown = backend === "gpu" && this.loan.name;
    const device = { backend, name: isBetterKnown ? `${this.loan.name} (WebGPU)` : name };
    const reason = fallbackReason?.replace(", WebGPU adapter,", this.loan.name ? `, ${this.loan.name},` : "");
    return { ...found, device, fallbackReason: reason ?? null };
  }
}

function reporter(phase: LoadProgress["phase"], emit: (progress: LoadProgress) => void) {
  let last = -Infinity;
  return (done: number, total: number) => {
    if (done < total && performance.now() - last < PROGRESS_MS) return;
    last = performance.now();
    emit({ phase, done, total });
  };
}
