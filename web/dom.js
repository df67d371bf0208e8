// Builds and updates elements. A string only ever becomes a text node, never markup.

/** @typedef {Node | string | false | null | undefined} Child */

const SVG = new Set(["svg", "path"]);

/**
 * @param {string} tag With classes, as in `p.ws-muted`.
 * @param {Record<string, string>} [attributes]
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = SVG.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  if (classes.length) element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/**
 * @param {string} text
 * @param {() => unknown} run
 * @param {Record<string, string>} [attributes]
 */
export function button(text, run, attributes = {}) {
  const element = h("button.ws-button", { type: "button", ...attributes }, text);
  // By a double click's second half, another button may have come under the pointer.
  element.onclick = ({ detail }) => detail > 1 || attributes["aria-disabled"] === "true" || run();
  return element;
}

/**
 * @param {string} title
 * @param {(Child | Child[])[]} children
 */
export function section(title, ...children) {
  const attributes = { "data-key": title, "aria-label": title };
  return h("section", attributes, h("h3", { tabindex: "-1" }, title), ...children);
}

/**
 * Makes `old` look like `fresh`. Elements that are in both stay, and so keep the focus, a
 * selection, and whether they are unfolded.
 * @param {Element} old
 * @param {Element} fresh
 */
export function update(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) old.onclick = fresh.onclick;
  if (old instanceof HTMLInputElement && fresh instanceof HTMLInputElement) {
    old.checked = fresh.checked;
  }

  const spare = [...old.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const index = spare.findIndex((other) => identity(other) === identity(child));
    if (index < 0) return child;
    const [kept] = spare.splice(index, 1);
    if (kept instanceof Element && child instanceof Element) update(kept, child);
    else if (kept.nodeValue !== child.nodeValue) kept.nodeValue = child.nodeValue;
    return kept;
  });
  for (const child of spare) child.remove();
  children.forEach((child, index) => {
    if (old.childNodes[index] !== child) old.insertBefore(child, old.childNodes[index] ?? null);
  });
}

/** @param {Node} node */
function identity(node) {
  if (!(node instanceof Element)) return node.nodeName;
  return `${node.nodeName} ${node.getAttribute("class")} ${node.getAttribute("data-key")}`;
}

/** @param {number} size */
export function bytes(size) {
  if (size >= 2 ** 30) return `${(size / 2 ** 30).toFixed(1)} GiB`;
  return `${(size / 2 ** 20).toFixed(size && size < 10 * 2 ** 20 ? 1 : 0)} MiB`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.round(seconds);
  if (whole >= 3600) return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  if (whole >= 100) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
}

/**
 * @param {Blob} blob
 * @param {string} name
 */
export function save(blob, name) {
  const link = Object.assign(document.createElement("a"), { download: name });
  link.href = URL.createObjectURL(blob);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}
