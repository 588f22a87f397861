import { type Compiler, compilesSubgroupMatrices, SUBGROUP_MATRICES } from "./matrices.js";

/** The parts of WebGPU that this file uses. */
interface Gpu {
  requestAdapter(options: unknown): Promise<Adapter | null>;
  wgslLanguageFeatures?: ReadonlySet<string>;
}

interface Adapter {
  info?: { vendor: string; architecture: string; description: string };
  features: ReadonlySet<string>;
  requestDevice(descriptor: { requiredFeatures: string[] }): Promise<Device>;
}

interface Device extends Compiler {
  features: ReadonlySet<string>;
  destroy(): void;
}

let lent: Gpu | undefined;

/**
 * The global object as the generated bindings see it, under the name `self`. wgpu finds WebGPU only in a
 * window's or worker's `navigator`, and this proxy lends wgpu any implementation without changing the real globals.
 */
export const scope = new Proxy(
  { Window: undefined, WorkerGlobalScope: true, navigator: {} },
  {
    get: (own, key) =>
      key === "navigator" ? { gpu: lent } : Reflect.get(key in own ? own : globalThis, key),
  },
);

let queue: Promise<unknown> = Promise.resolve();

/** One model's use of WebGPU. Unlike wgpu, a session knows the adapter's vendor and can free its devices at once. */
export class GpuSession {
  name?: string;
  private readonly devices: Device[] = [];
  private readonly gpu?: Gpu;

  constructor(given?: object) {
    this.gpu = (given ?? (globalThis.navigator as { gpu?: object } | undefined)?.gpu) as Gpu | undefined;
  }

  /** Runs `open` with this session's WebGPU implementation in `scope`. Sessions take turns in `scope`. */
  during<T>(open: () => Promise<T>): Promise<T> {
    const turn = queue.then(async () => {
      lent = this.gpu && this.watch(this.gpu);
      return open().finally(() => {
        lent = undefined;
      });
    });
    queue = turn.catch(() => {});
    return turn;
  }

  destroyDevices(): void {
    for (const device of this.devices.splice(0)) device.destroy();
  }

  private watch(gpu: Gpu): Gpu {
    const watched: Gpu = {
      wgslLanguageFeatures: new Set(gpu.wgslLanguageFeatures?.keys()),
      requestAdapter: async (options) => {
        const adapter = await gpu.requestAdapter(options).catch(() => null);
        if (!adapter) return null;
        const { vendor = "", architecture = "", description = "" } = adapter.info ?? {};
        this.name = description || `${vendor} ${architecture}`.trim() || undefined;
        // Apple's GPUs emulate the packed dot product, and floats are faster there.
        if (vendor === "apple") watched.wgslLanguageFeatures = new Set();
        const requestDevice = adapter.requestDevice.bind(adapter);
        adapter.requestDevice = async (descriptor) => {
          // wgpu cannot ask for subgroup matrices. The kernels that use them need f16 and subgroups too.
          const { requiredFeatures } = descriptor;
          const hasMatrices =
            adapter.features.has(SUBGROUP_MATRICES) &&
            ["shader-f16", "subgroups"].every((feature) => requiredFeatures.includes(feature));
          if (hasMatrices) requiredFeatures.push(SUBGROUP_MATRICES);
          const device = withSetOfFeatures(await requestDevice(descriptor));
          this.devices.push(device);
          if (hasMatrices && !(await compilesSubgroupMatrices(device)))
            device.features.delete(SUBGROUP_MATRICES);
          // Dawn lists the shapes of subgroup matrices only for the adapter, which the backend cannot reach.
          return Object.defineProperty(device, "adapterInfo", { value: adapter.info, configurable: true });
        };
        return withSetOfFeatures(adapter);
      },
    };
    return watched;
  }
}

/** Makes `features` a real `Set`, because wgpu calls methods that Dawn in Node leaves out. */
function withSetOfFeatures<T extends Adapter | Device>(owner: T): T & { features: Set<string> } {
  const features = new Set(owner.features.keys());
  return Object.defineProperty(owner, "features", { value: features, configurable: true }) as T & {
    features: Set<string>;
  };
}
