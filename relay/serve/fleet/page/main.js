// The fleet page. Every event changes `page` and calls `render`, which draws from it alone.

import { fetchFlags, renderFlags, renderOverrides } from "./flags.js";
import { follow } from "./link.js";
import { NodeList, is, worstOf } from "./nodes.js";
import { $, count, duration, number, say } from "./text.js";

const FLAGS_EVERY_MS = 5_000;
const TYPING_MS = 150;

const page = {
  key: sessionStorage.getItem("relay.key"),
  link: "connecting", // Or live, lost or refused.
  reason: "",
  fleet: null,
  receivedAt: 0,
  contactAt: 0,
  condition: null,
  flags: null,
  flagsError: null,
};
const nodeList = new NodeList($("#node-list tbody"), render);
const tiles = document.querySelectorAll(".tile");
const tab = () => (location.hash === "#flags" ? "flags" : "nodes");
const secsSince = (time) => (Date.now() - time) / 1000; // Unlike performance.now, it counts sleep.
let hangUp, flagsTimer, flagsRequest;

function update(changes) {
  Object.assign(page, changes);
  render();
}

function connect(key) {
  hangUp?.();
  sessionStorage.removeItem("relay.key");
  update({ key, link: "connecting", fleet: null, flags: null });
  hangUp = follow(key, {
    onContact: () => (page.contactAt = Date.now()),
    onFleet(fleet) {
      const isBack = page.link !== "live";
      update({ fleet, link: "live", receivedAt: Date.now() });
      if (isBack && key) sessionStorage.setItem("relay.key", key);
      if (isBack) loadFlags();
    },
    onLost: (reason) => update({ link: "lost", reason }),
    onRefused(reason) {
      sessionStorage.removeItem("relay.key");
      update({ key: null, link: "refused", reason: key ? reason : "", fleet: null, flags: null });
      $("#key").focus();
    },
  });
}

function loadFlags(delay = 0) {
  clearTimeout(flagsTimer);
  flagsRequest?.abort();
  const { signal } = (flagsRequest = new AbortController());
  flagsTimer = setTimeout(async () => {
    if (tab() !== "flags" || page.link !== "live" || document.hidden) return;
    const outcome = await fetchFlags(page.key, $("#search").value.trim(), $("#order").value, signal).then(
      (flags) => ({ flags, flagsError: null }),
      (error) => ({ flagsError: error.message }),
    );
    if (signal.aborted) return;
    update(outcome);
    loadFlags(FLAGS_EVERY_MS);
  }, delay);
}

function render() {
  const { fleet, link, reason } = page;
  document.body.dataset.link = link;
  document.body.dataset.tab = tab();
  say($("#link"), { connecting: "Connecting", live: "Live", lost: "Link lost", refused: "Needs a key" }[link]);
  say($("#here"), fleet?.nodes[0].name ?? "");
  say($("#refusal"), link === "refused" && reason ? `Refused: ${reason.split(": ")[0]}.` : "");
  $("#forget").hidden = !page.key;
  $("#sign-in").hidden = link !== "refused";
  $("#outage").hidden = link !== "lost";
  $("#fleet").hidden = !fleet;
  const since = fleet ? ` What you see is from ${new Date(page.contactAt).toLocaleTimeString()}.` : "";
  say($("#outage"), `This page has lost its link to the node${reason && `: ${reason}`}.${since} Trying again.`);
  if (!fleet) {
    document.title = "Fleet · relay";
    return;
  }

  const elapsed = secsSince(page.receivedAt);
  renderSummary(fleet, elapsed);
  $("#overrides").hidden = !fleet.overrides.length;
  renderOverrides($("#overrides ul"), fleet.overrides, elapsed);
  for (const anchor of document.querySelectorAll("nav a")) {
    anchor.ariaCurrent = anchor.hash === `#${tab()}` ? "page" : null;
  }
  $("#search").placeholder = $("#search").ariaLabel = `Search ${tab()}`;
  say($("#footnote"), tab() === "nodes" ? renderNodeTab(fleet, elapsed) : renderFlagTab());
}

function renderSummary({ nodes, unlisted, unlisted_unwell }, elapsed) {
  const present = nodes.filter((node) => !is(node, "stopped"));
  const inContact = present.filter((node) => !is(node, "lost"));
  const total = present.length + unlisted;
  const unwell = present.filter((node) => !is(node, "synced")).length + unlisted_unwell;
  let verdict = total === 1 ? "This node has the newest flags" : `All ${number(total)} nodes have the newest flags`;
  if (unwell) verdict = `${number(unwell)} of ${count(total, "node")} may not have the newest flags`;
  say($("#verdict"), page.link === "lost" ? `When last seen: ${verdict.toLowerCase()}` : verdict);
  $("#verdict").className = worstOf(present) ?? (unwell ? "stale" : "synced");
  const news = page.link === "lost" ? "Link lost" : unwell ? `${number(unwell)} not synced` : "Synced";
  document.title = `${news} · ${nodes[0].name} · relay`;

  const oldest = inContact.reduce((age, node) => Math.max(age, node.config_age_secs), 0);
  const subscribers = inContact.reduce((sum, node) => sum + node.subscribers, 0);
  const versions = new Set(inContact.map((node) => node.version).filter(Boolean));
  const facts = [
    count(subscribers, "subscriber"),
    oldest > 0 && `oldest flags ${duration(oldest + elapsed)}`,
    versions.size > 1 && `${versions.size} versions of relay`,
  ];
  say($("#summary"), facts.filter(Boolean).join(" · "));

  for (const tile of tiles) {
    const { condition } = tile.dataset;
    const n = nodes.filter((node) => is(node, condition)).length;
    say(tile.querySelector("b"), number(n));
    tile.classList.toggle(condition, n > 0);
    tile.ariaPressed = page.condition === condition;
  }
}

// Each tab returns its footnote.
function renderNodeTab({ nodes, unlisted }, elapsed) {
  const search = $("#search").value.trim().toLowerCase();
  const matching = nodeList.render(nodes, { search, condition: page.condition, elapsed });
  if (search || page.condition) return `Matching: ${number(matching)} of ${count(nodes.length, "node")}.`;
  if (unlisted) return `There is no room to list ${count(unlisted, "more node")}. Open this page at their parent.`;
  return nodes.length === 1 ? "No node follows this one yet." : "";
}

function renderFlagTab() {
  renderFlags($("#flag-list tbody"), page.flags?.flags ?? []);
  if (page.flagsError) return `The flags could not be refreshed: ${page.flagsError}.`;
  if (!page.flags) return "Loading.";
  const { flags, matching, total } = page.flags;
  const rest = flags.length < matching ? " Search to see the rest." : "";
  return (
    `Showing ${number(flags.length)} of ${count(total, "flag")}.${rest} Counts cover evaluations by this ` +
    "node and those below it since it started, but not those that providers make in process."
  );
}

for (const tile of tiles) {
  tile.onclick = () => {
    const { condition } = tile.dataset;
    location.hash = "#nodes";
    update({ condition: page.condition === condition ? null : condition });
  };
}
$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  connect($("#key").value.trim());
  $("#key").value = "";
};
$("#forget").onclick = () => connect(null);
$("#order").onchange = () => loadFlags();
$("#search").oninput = () => {
  render();
  loadFlags(TYPING_MS);
};
addEventListener("hashchange", () => {
  $("#search").value = "";
  render();
  loadFlags();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  $("#search").focus();
});
document.addEventListener("visibilitychange", () => loadFlags());

setInterval(render, 1000); // Ages grow.
connect(page.key);
