/** Subgroup matrices (tensor cores). The feature is experimental, so Chromium offers it only behind a flag. */
export const SUBGROUP_MATRICES = "chromium-experimental-subgroup-matrix";

/** The parts of a `GPUDevice` that this file uses. */
export interface Compiler {
  pushErrorScope(filter: "validation"): void;
  popErrorScope(): Promise<unknown>;
  createShaderModule(descriptor: { code: string }): unknown;
}

/** Each form of the feature's syntax that the kernels use. */
const PROBE = `enable f16;
enable subgroups;
enable chromium_experimental_subgroup_matrix;
diagnostic(off, chromium.subgroup_matrix_uniformity);
@group(0) @binding(0) var<storage> inputs: array<f16>;
var<workgroup> weights: array<f16, 64>;
var<workgroup> sums: array<f32, 64>;
fn multiply() {
  let a = subgroupMatrixLoad<subgroup_matrix_left<f16, 8, 8>, row_major>(&inputs, 0, 8);
  let b = subgroupMatrixLoad<subgroup_matrix_right<f16, 8, 8>, col_major>(&weights, 0, 8);
  var c = subgroup_matrix_result<f32, 8, 8>();
  c = subgroupMatrixLoad<subgroup_matrix_result<f32, 8, 8>, row_major>(&sums, 0, 8);
  subgroupMatrixStore<row_major>(&sums, 0, subgroupMatrixMultiplyAccumulate(a, b, c), 8);
}`;

/** Whether `device` takes the kernels' syntax for subgroup matrices, which differs between versions of Chromium. */
export async function compilesSubgroupMatrices(device: Compiler): Promise<boolean> {
  device.pushErrorScope("validation");
  device.createShaderModule({ code: PROBE });
  return (await device.popErrorScope()) === null;
}
