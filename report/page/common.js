// What the other scripts share: formats, elements and the tooltip.

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const highest = (numbers) => numbers.reduce((most, number) => Math.max(most, number), 0);

/** Objects from a row of column names followed by rows of cells. */
function records([names, ...rows]) {
  return rows.map((row) => {
    const record = {};
    for (let i = 0; i < names.length; ++i) record[names[i]] = row[i];
    return record;
  });
}

/** The position of the last of the rising `numbers` that is at most `limit`; 0 if there is none. */
function lastAtMost(numbers, limit) {
  let low = 0;
  let high = numbers.length - 1;
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (numbers[middle] <= limit) low = middle;
    else high = middle - 1;
  }
  return low;
}

function threeDigits(number) {
  const size = Math.abs(number);
  return number.toFixed((size < 99.95) + (size < 9.995));
}

function formatBytes(bytes, digits = threeDigits) {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB'];
  let unit = 0;
  for (; Math.abs(bytes) >= 1023.5 && unit + 1 < units.length; ++unit) bytes /= 1024;
  return `${unit === 0 ? Math.round(bytes) : digits(bytes)} ${units[unit]}`;
}

function formatSeconds(seconds, digits = threeDigits) {
  if (seconds === 0) return '0 s';
  const units = ['s', 'ms', '\u00b5s', 'ns'];
  let unit = 0;
  for (; Math.abs(seconds) < 0.9995 && unit + 1 < units.length; ++unit) seconds *= 1000;
  return `${digits(seconds)} ${units[unit]}`;
}

const formatNumber = (number) => number.toLocaleString('en-US');
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? '' : 's'}`;
const formatShare = (part, whole) => `${whole > 0 ? Math.round((100 * part) / whole) : 0}%`;

function formatChange(before, after) {
  const percent = before > 0 ? (100 * (after - before)) / before : 0;
  return `${percent < -0.05 ? '\u2212' : '+'}${Math.abs(percent).toFixed(1)}%`;
}

/** Makes "tag.class.class". Strings become text nodes, so no name is ever read as markup. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children);
  return node;
}

function button(selector, label, onClick) {
  const node = element(selector, label);
  node.addEventListener('click', onClick);
  return node;
}

const spoken = (word) => word.replaceAll('_', ' ');
const cssName = (word) => `--${word.replace(/[_ ]/g, '-')}`;
const styleOf = (word) => getComputedStyle(document.body).getPropertyValue(cssName(word)).trim();

/** A kind or a method, after a square of its colour. */
function keyed(word, label = spoken(word)) {
  const swatch = element('span.swatch');
  swatch.style.background = `var(${cssName(word)})`;
  return element('span', swatch, label);
}

function line(label, value) {
  const node = element('div.line', element('span', label), element('span', value));
  node.title = node.firstChild.textContent;  // It may be cut short.
  return node;
}

/** Shows the nodes that `describe(event)` returns, if any, beside the pointer while it is over `node`. */
function addTooltip(node, describe) {
  const tooltip = byId('tooltip');
  const gap = 14;
  node.onmouseleave = () => { tooltip.hidden = true; };
  node.onmousemove = (event) => {
    const children = event.buttons === 0 && describe(event);
    tooltip.hidden = !children;
    if (!children) return;
    tooltip.replaceChildren(...children);
    const beside = (at, size, room) => Math.max(0, at + gap + size < room ? at + gap : at - gap - size);
    tooltip.style.left = '0';
    tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, innerWidth - gap)}px`;
    tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
  };
}
