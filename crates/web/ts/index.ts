export { type DigestOptions, digestPage } from "./digest.js";
export { type ErrorCode, WeftlineError } from "./error.js";
export type { ContinueOptions, Model, Readout, ReadoutRequest, Snapshot } from "./model.js";
export type * from "./types/decisions.js";
export type * from "./types/openai.js";
export type * from "./types/options.js";
export { Weftline } from "./weftline.js";
