// Evaluates string flags with @openfeature/flagd-core. Input: [{document, key, contexts}].
// Output: for each, the value in each context, with null for the code's default.
import { readFileSync } from "node:fs";
import { FlagdCore } from "@openfeature/flagd-core";

const silent = { error() {}, warn() {}, info() {}, debug() {} };

const values = JSON.parse(readFileSync(0)).map(({ document, key, contexts }) => {
  const core = new FlagdCore(undefined, silent);
  core.setConfigurations(document);
  return contexts.map((context) => core.resolveStringEvaluation(key, null, context).value);
});
process.stdout.write(JSON.stringify(values));
