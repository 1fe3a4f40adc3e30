// Given a script's name as JSON, prints it with its imports, for a browser, as a JSON string.

import { readFileSync } from "node:fs";
import { buildSync } from "esbuild";

const entryPoints = [JSON.parse(readFileSync(0, "utf8"))];
console.log(JSON.stringify(buildSync({ entryPoints, bundle: true, write: false }).outputFiles[0].text));
