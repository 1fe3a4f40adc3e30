// The flag list with its usage counts, and the overrides in force.

import { badge, duration, element, number, show } from "./text.js";

const NAMED_VARIANTS = 3;
const PLACES = { emergency_file: "in flag.db", store: "by an operator", parent: "above this node" };

// The node does the searching, since it may hold 100,000 flags.
export async function fetchFlags(key, search, order, signal) {
  const response = await fetch(`v1/fleet/flags?${new URLSearchParams({ search, order })}`, {
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal,
  });
  if (!response.ok) throw new Error(`the node answered ${response.status}`);
  return response.json();
}

export function renderFlags(body, flags) {
  show(body, flags, (flag) =>
    element(
      "tr",
      "",
      Object.assign(element("th", "", label(flag)), { scope: "row" }),
      element(
        "td",
        "status",
        element(
          "div",
          "",
          element("bdi", "name", flag.default_variant ?? "–"),
          flag.targeted && element("span", "tag", "targeting"),
          flag.state === "DISABLED" && badge("stopped", "Disabled"),
          flag.overridden && badge("overridden", "Overridden"),
        ),
      ),
      element("td", "number evaluations", number(flag.evaluations)),
      element("td", "variants", ...variants(flag)),
      element("td", "number last", flag.evaluations ? `${duration(flag.last_evaluated_secs)} ago` : "–"),
    ),
  );
}

export function renderOverrides(list, overrides, elapsed) {
  const items = overrides.map(({ expires_in_secs: secs, ...override }) => ({
    ...override,
    expiry: secs === null ? "until cleared" : `expires in ${duration(secs - elapsed)}`,
  }));
  show(list, items, (override) =>
    element(
      "li",
      "",
      label(override),
      element("code", "", `→ ${override.values || "no value"}`),
      override.conditional && element("span", "tag", "for some"),
      override.reason && element("q", "", override.reason),
      element("small", "", `set ${PLACES[override.set_in]}, ${override.expiry}`),
    ),
  );
}

function label({ key, flag_set: set }) {
  return element("span", "label", element("bdi", "name", key), set && element("bdi", "tag", set));
}

function variants({ variants, evaluations }) {
  if (!evaluations) return [];
  const shares = Object.entries(variants)
    .sort(([, a], [, b]) => b - a)
    .map(([name, times]) => [name || "code default", (100 * times) / evaluations]);
  const bar = element("span", "bar");
  for (const [, share] of shares) bar.appendChild(element("i")).style.flexGrow = share;
  const legend = shares
    .slice(0, NAMED_VARIANTS)
    .map(([name, share]) => `${name} ${share < 1 ? "<1" : Math.round(share)}%`);
  return [bar, element("small", "", legend.join(" · "))];
}
