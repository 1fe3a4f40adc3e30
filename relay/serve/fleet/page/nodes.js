// The tree of nodes. Trouble comes first, and a crowd of healthy nodes is folded into one row.

import { badge, count, duration, element, number, show } from "./text.js";

// Of one parent's children, until the reader asks for more:
const CROWD = 12; // Up to so many are all shown.
const FIRST_ROWS = 3; // Of a crowd, so many ordinary edges are,
const FIRST_NOTABLE = 30; // and so many that are relays, in trouble, or searched for.
const MORE_ROWS = 500;
const CALM = 3; // The urgency of a node with nothing to tell.
const SEVERITY = ["lost", "stale", "lagging"];
const WHY_STALE = {
  starting: "no flags yet",
  local: "from its own disk",
  bootstrap: "from bootstrap",
  stream_lost: "updates have stopped",
  too_old: "too old to be ready",
};

export function is(node, condition) {
  if (condition === "synced") return node.up_to_date && node.state === "live";
  return node.conditions.includes(condition);
}

export const worstOf = (nodes) => SEVERITY.find((c) => nodes.some((node) => is(node, c)));

// Lower comes first. Lagging does not count: every change would shuffle the rows for a second.
function urgency(node) {
  if (is(node, "stopped")) return CALM + 1;
  return [is(node, "lost"), is(node, "stale"), node.overridden_here.length > 0, true].indexOf(true);
}

function grow(nodes) {
  const path = [];
  for (const node of nodes) {
    const parent = path[node.depth - 1];
    const branch = { node, key: `${parent?.key ?? ""}/${node.name}`, children: [] };
    parent?.children.push(branch);
    path[node.depth] = branch;
  }
  return path[0];
}

// The part of a branch that leads to wanted nodes, in order, or null if none does.
function pruned({ node, key, children }, wanted) {
  const kept = children.map((child) => pruned(child, wanted)).filter(Boolean);
  if (!kept.length && !wanted(node)) return null;
  kept.sort((a, b) => a.urgency - b.urgency || !a.children.length - !b.children.length);
  return {
    node,
    key,
    children: kept,
    all: [node, ...kept.flatMap((child) => child.all)],
    urgency: Math.min(urgency(node), kept[0]?.urgency ?? Infinity),
  };
}

export class NodeList {
  #body;
  #onChange;
  #closed = new Set();
  #extraRows = new Map();

  constructor(body, onChange) {
    this.#body = body;
    this.#onChange = onChange;
  }

  // Returns how many nodes match. `elapsed` is the seconds since the node sent them.
  render(nodes, { search, condition, elapsed }) {
    const wanted = (node) =>
      (!condition || is(node, condition)) &&
      [node.name, node.role, node.version, ...(node.teams ?? []), ...node.overridden_here].some(
        (word) => word.toLowerCase().includes(search),
      );
    const top = pruned(grow(nodes), wanted);
    const view = { wanted, elapsed, filtered: Boolean(search || condition) };
    show(this.#body, top ? [...this.#rows(top, [], view)] : [], (row) => this.#build(row));
    return nodes.filter(wanted).length;
  }

  *#rows({ node, key, children, all }, guides, view) {
    const open = view.filtered || !this.#closed.has(key);
    const ageless = node.config_age_secs === null ? "–" : "current";
    yield {
      key,
      guides,
      node,
      open: children.length ? open : null,
      below: all.length - 1,
      worstBelow: open ? null : worstOf(all.slice(1)),
      context: !view.wanted(node),
      age: node.config_age_secs ? duration(node.config_age_secs + view.elapsed) : ageless,
      contact: node.last_contact_secs !== null && duration(node.last_contact_secs + view.elapsed),
    };
    if (!open) return;

    const trunk = guides.map((guide) => ({ tee: "pass", end: "gap" })[guide] ?? guide);
    const notable = children.filter((c) => view.filtered || c.children.length || c.urgency < CALM);
    const room = Math.min(notable.length + FIRST_ROWS, FIRST_NOTABLE) + (this.#extraRows.get(key) ?? 0);
    const shown = children.length > CROWD ? children.slice(0, room) : children;
    for (const child of shown) {
      yield* this.#rows(child, [...trunk, child === children.at(-1) ? "end" : "tee"], view);
    }
    const rest = children.slice(shown.length).flatMap((child) => child.all);
    if (rest.length) {
      const tally = ["synced", ...SEVERITY, "overridden", "stopped"]
        .map((condition) => [condition, rest.filter((each) => is(each, condition)).length])
        .filter(([, n]) => n);
      yield { key: `${key}/`, parent: key, guides: [...trunk, "end"], more: rest.length, tally };
    }
  }

  #build(row) {
    const guides = row.guides.map((guide) => element("i", `guide ${guide}`));
    return row.more ? this.#moreRow(row, guides) : this.#nodeRow(row, guides);
  }

  #moreRow({ parent, more, tally }, guides) {
    const button = element("button", "more", count(more, "more node"));
    button.onclick = () => {
      this.#extraRows.set(parent, (this.#extraRows.get(parent) ?? 0) + MORE_ROWS);
      this.#onChange();
    };
    const badges = tally.map(([condition, n]) => badge(condition, `${number(n)} ${condition}`));
    const status = element("td", "status", element("div", "", ...badges));
    status.colSpan = 6;
    return element("tr", "", element("th", "tree", element("div", "", ...guides, button)), status);
  }

  #nodeRow({ key, node, open, below, worstBelow, context, age, contact }, guides) {
    const mood = worstOf([node]) ?? (is(node, "stopped") ? "stopped" : "synced");
    const mark = element(open === null ? "i" : "button", `mark ${mood}`);
    if (open !== null) {
      mark.ariaExpanded = open;
      mark.ariaLabel = `${count(below, "node")} below ${node.name}`;
      mark.onclick = () => {
        if (!this.#closed.delete(key)) this.#closed.add(key);
        this.#onChange();
      };
    }
    const label = element(
      "span",
      "label",
      element("bdi", "name", node.name),
      ...(node.teams ?? []).map((team) => element("bdi", "tag", team)),
      open === false && badge(worstBelow ?? "plain", `${number(below)} below`, worstBelow && `some ${worstBelow}`),
    );
    const name = element("th", "tree", element("div", "", ...guides, mark, label));
    name.scope = "row";
    return element(
      "tr",
      `node ${mood}${context ? " context" : ""}`,
      name,
      element("td", "status", element("div", "", ...badges(node, contact))),
      element("td", `number age${node.config_age_secs ? " aging" : ""}`, age),
      element("td", "source", node.config_source ?? "–"),
      element("td", "number subscribers", number(node.subscribers)),
      element("td", "role", node.role),
      element("td", "version", node.version),
    );
  }
}

function badges(node, contact) {
  const keys = node.overridden_here.join(", ");
  const details = {
    lost: `last seen ${contact} ago`,
    stopped: `${contact} ago`,
    stale: WHY_STALE[node.state] ?? node.state,
    lagging: node.synced && "as its parent is",
    overridden: keys ? `${keys}, set here` : count(node.overrides, "flag"),
  };
  const conditions = is(node, "synced") ? ["synced", ...node.conditions] : node.conditions;
  return conditions.map((each) => badge(each, each[0].toUpperCase() + each.slice(1), details[each]));
}
