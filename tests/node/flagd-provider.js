// The JavaScript flagd provider as a process: one JSON request a line in, one JSON answer a line out.
// The only argument is the provider's options, as JSON. The first answer says whether it started.

import { createInterface } from "node:readline";
import { FlagdProvider } from "@openfeature/flagd-provider";
import { OpenFeature, ProviderEvents } from "@openfeature/server-sdk";

const answer = (value) => process.stdout.write(JSON.stringify(value) + "\n");
console.log = console.info = console.debug = console.error; // Keep stdout for answers.

const client = OpenFeature.getClient();
const events = [];
for (const type of Object.values(ProviderEvents)) {
  client.addHandler(type, (details) => events.push({ type, flagsChanged: details?.flagsChanged }));
}

const getters = {
  boolean: client.getBooleanDetails,
  string: client.getStringDetails,
  number: client.getNumberDetails,
  object: client.getObjectDetails,
};
const actions = {
  details: ({ key, fallback, context }) => getters[typeof fallback].call(client, key, fallback, context),
  events: () => events,
  status: () => client.providerStatus,
};

try {
  await OpenFeature.setProviderAndWait(new FlagdProvider(JSON.parse(process.argv[2])));
  answer(null);
} catch (error) {
  answer(String(error));
}
for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  answer(await actions[request.action](request));
}
process.exit(); // The provider's retry timers would keep Node.js alive.
