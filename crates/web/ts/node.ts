/** Node's own modules, reached without an `import` that a bundler would try to follow. */
export const node: NodeJS.Process | undefined =
  typeof process === "object" && "getBuiltinModule" in process && !("document" in globalThis)
    ? process
    : undefined;
