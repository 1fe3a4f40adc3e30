// Words, numbers and elements. Whatever a node says goes into the page as text, never as markup.

export const $ = (selector) => document.querySelector(selector);

export const number = new Intl.NumberFormat("en").format;

export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

export function duration(secs) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (secs >= 2 * size) return `${Math.floor(secs / size)} ${unit}`;
  }
  return `${Math.max(0, Math.floor(secs))} s`;
}

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

export function badge(kind, label, detail) {
  return element("span", `badge ${kind}`, element("b", "", label), detail && element("span", "", detail));
}

// A screen reader announces each write to a live region, so write only what is new.
export function say(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

// Bring a list up to date. An item that is as it was keeps its element, and with that the reader's
// selection. Items are plain data with a `key`, and `build` may use nothing else.
export function show(parent, items, build) {
  const focused = parent.contains(document.activeElement) && document.activeElement.closest("tr");
  const held = new Map([...parent.children].map((child) => [child.shows, child]));
  const children = items.map((item) => {
    const shows = JSON.stringify(item);
    const child = held.get(shows) ?? Object.assign(build(item), { shows, key: item.key });
    held.delete(shows);
    return child;
  });
  for (const gone of held.values()) gone.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  if (focused && !parent.contains(document.activeElement)) {
    const successor = children.find((child) => child.key === focused.key);
    successor?.querySelector("button")?.focus({ preventScroll: true });
  }
}
