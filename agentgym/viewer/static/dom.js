// Elements, numbers and the tooltip. A run's text only ever enters the page as text nodes.

const $ = (id) => document.getElementById(id);
const present = (part) => part !== null && part !== undefined && part !== false && part !== "";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name === "tip") element.tip = value;
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (present(value)) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (present(child)) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const classes = (...names) => names.filter(Boolean).join(" ");
const empty = (text) => html("p", { class: "empty" }, text);

function put(element, ...children) {
  element.replaceChildren();
  fill(element, {}, children);
}

// A line that may be cut short is given whole on hovering.
function putLine(element, text) {
  put(element, text);
  element.title = text;
}

// Alt with an arrow is the browser's Back or Forward, as Command with one is on a Mac.
const isShortcut = (event) => event.altKey || event.metaKey;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const largest = (values, least = -Infinity) => values.reduce((most, value) => Math.max(most, value), least);
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => (typeof share === "number" ? `${(100 * share).toFixed(1)}%` : "–");
const signed = (value) => (value > 0 ? "+" : "") + number(value);

function number(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(1).replace("-", "−");
  return String(size >= 100 ? Math.round(value) : +value.toPrecision(3)).replace("-", "−");
}

function shorten(text, most) {
  const characters = [...text.slice(0, 2 * most + 2)];
  return characters.length > most ? `${characters.slice(0, most - 1).join("")}…` : text;
}

const MARKS = { success: "✓", failure: "✗", error: "!" };
const outcomeOf = (episode) => (episode.error !== null ? "error" : episode.success ? "success" : "failure");

// An element's `tip` is a function of the mouse event.
document.addEventListener("mousemove", (event) => {
  let owner = event.target;
  while (owner && !owner.tip) owner = owner.parentElement;
  const tip = $("tip");
  tip.hidden = !owner;
  if (!owner) return;
  put(tip, owner.tip(event));
  const below = event.clientY + 16 + tip.offsetHeight < innerHeight;
  tip.style.left = "0";
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${Math.max(4, below ? event.clientY + 16 : event.clientY - 10 - tip.offsetHeight)}px`;
});
document.documentElement.addEventListener("mouseleave", () => ($("tip").hidden = true));
