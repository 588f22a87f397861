import * as weftline from "weftline";

/** The code of the error that a promise fails with. */
const codeOf = (promise) =>
  promise.then(
    () => "no error",
    (error) => (error instanceof weftline.WeftlineError ? error.code : String(error)),
  );
/** The likeliest `count` tokens after `prompt`, whatever they are. */
const greedy = (count, prompt = [5, 9]) => ({ prompt, max_tokens: count, temperature: 0, ignore_eos: true });
const textOf = async (model, ...request) =>
  (await model.completions.create(greedy(...request))).choices[0].text;

Object.assign(window, weftline, { codeOf, greedy, textOf });
