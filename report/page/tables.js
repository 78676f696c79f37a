// The tables. Only the rows in view are in the document, so their number does not matter.

const ROWS_DRAWN = 32;
const collator = new Intl.Collator('en', { numeric: true });

const textColumn = (title, key, width) => ({ title, key, width });
const numberColumn = (title, key, format, width = 86) =>
  ({ title, key, format, width: `${width}px`, numeric: true });
const timeColumn = (title, key) => numberColumn(title, key, formatSeconds);
const bytesColumn = (title, key) => numberColumn(title, key, formatBytes, 100);
const withBar = (column) => ({ ...column, bar: true });
const flexible = (least, share) => `minmax(${least}px, ${share}fr)`;

/** Tests whether a text has every word of `query`, in any case. */
function matcher(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (text) => {
    const lower = words.length > 0 ? text.toLowerCase() : '';
    return words.every((word) => lower.includes(word));
  };
}

class Grid {
  #order = null;
  #query = '';
  #rows = [];

  /**
   * `arrange(matches, compare)` gives the rows to show; by default, the `items` that match, sorted.
   * Columns with nothing in them are left out.
   */
  constructor(columns, items, arrange = null) {
    this.columns = columns.filter((column) => column.always || items.some((item) => item[column.key]));
    this.most = this.columns.map((column) => column.bar && highest(items.map((item) => item[column.key])));
    // Each text ends in a dot, so that "layer.1." finds layer.1 and what is below it, but not layer.10.
    const texts = this.columns.filter((column) => !column.numeric);
    this.arrange = arrange ?? ((matches, compare) =>
      items.filter((item) => matches(texts.map((column) => `${item[column.key]}.`).join(' '))).sort(compare));

    this.titles = element('div.row.titles', ...this.columns.map((column) => this.#title(column)));
    this.titles.setAttribute('role', 'row');
    this.body = element('div.rows');
    this.node = element('div.grid', this.titles, this.body);
    this.node.setAttribute('role', 'table');
    this.node.style.setProperty('--columns', this.columns.map((column) => column.width).join(' '));
    this.node.addEventListener('scroll', () => this.#draw());
  }

  get length() { return this.#rows.length; }

  search(query) {
    this.#query = query;
    this.node.scrollTop = 0;
    this.refresh();
    return this;
  }

  refresh() {
    let compare = () => 0;
    if (this.#order) {
      const { column: { key, numeric }, sign } = this.#order;
      compare = numeric ? (a, b) => sign * (a[key] > b[key] ? 1 : -(a[key] < b[key]))
                        : (a, b) => (a[key] === b[key] ? 0 : sign * collator.compare(a[key], b[key]));
    }
    this.#rows = this.arrange(matcher(this.#query), compare);
    this.#draw();
    this.onRefresh?.();
  }

  #title(column) {
    const title = element(column.numeric ? 'div.number' : 'div', button('button', column.title, () => {
      const first = column.numeric && column.key !== 'index' ? -1 : 1;
      const sign = this.#order?.column === column ? -this.#order.sign : first;
      this.#order = { column, sign };
      for (const other of this.titles.children) other.removeAttribute('aria-sort');
      title.setAttribute('aria-sort', sign > 0 ? 'ascending' : 'descending');
      this.search(this.#query);
    }));
    title.setAttribute('role', 'columnheader');
    return title;
  }

  #cell(item, column, most) {
    const value = item[column.key];
    let content = value;
    if (column.render) content = column.render(item);
    else if (column.numeric) content = value || column.always ? column.format(value) : '';
    const cell = element(column.numeric ? 'div.number' : 'div', content);
    cell.setAttribute('role', 'cell');
    if (!column.numeric) cell.title = value;
    if (most) {
      cell.classList.add('bar');
      cell.style.setProperty('--share', `${(100 * value) / most}%`);
    }
    return cell;
  }

  #draw() {
    const height = parseFloat(styleOf('row'));
    const first = Math.max(0, Math.floor(this.node.scrollTop / height) - 4);
    this.body.style.height = `${this.#rows.length * height}px`;
    this.body.style.paddingTop = `${Math.min(first, this.#rows.length) * height}px`;
    this.body.replaceChildren(...this.#rows.slice(first, first + ROWS_DRAWN).map((item) => {
      const row = element('div.row', ...this.columns.map((column, i) => this.#cell(item, column, this.most[i])));
      row.setAttribute('role', 'row');
      return row;
    }));
  }
}

function opGrid(ops) {
  return new Grid([
    { ...numberColumn('#', 'index', String, 60), always: true },
    textColumn('op', 'name', flexible(150, 3.6)),
    textColumn('phase', 'phase', '84px'),
    textColumn('module', 'path', flexible(140, 4)),
    textColumn('source', 'source', flexible(110, 2.5)),
    textColumn('arguments', 'args', flexible(110, 3)),
    withBar(timeColumn('time', 'seconds')),
    timeColumn('alone', 'alone'),
    numberColumn('host', 'host', formatSeconds, 76),
    withBar(numberColumn('adds', 'adds', formatBytes)),
    numberColumn('peak', 'peak', formatBytes),
  ], ops);
}

/** Opens the tree level by level while it still fits the table without much scrolling. */
function openFirstLevels(root) {
  let shown = 1;
  for (let level = [root]; level.length > 0; level = level.flatMap((module) => module.children)) {
    shown += sum(level.map((module) => module.children.length));
    if (shown > 2 * ROWS_DRAWN && level[0] !== root) return;
    for (const module of level) module.open = true;
  }
}

function moduleGrid(modules, showOps) {
  openFirstLevels(modules[0]);
  const name = (module) => {
    const fold = module.children.length === 0 ? element('span.fold') : button('button.fold', '', () => {
      module.open = !module.open;
      grid.refresh();
    });
    if (module.children.length > 0) {
      fold.setAttribute('aria-label', `Submodules of ${module.path}`);
      fold.setAttribute('aria-expanded', module.unfolded);
    }
    fold.style.marginLeft = `${14 * module.depth}px`;
    return element('span', fold, module.depth === 0 ? '(all)' : module.name);
  };
  // A search shows the modules that match, under their ancestors.
  const arrange = (matches, compare) => {
    const searching = !matches('');
    const kept = new Set();
    for (const module of [...modules].reverse()) {
      if (kept.has(module) || matches(`${module.path}.`)) kept.add(module).add(modules[module.parent]);
    }
    const rows = [];
    const visit = (module) => {
      if (!kept.has(module)) return;
      rows.push(module);
      module.unfolded = Boolean(module.open || (searching && !matches(`${module.path}.`)));
      if (module.unfolded) [...module.children].sort(compare).forEach(visit);
    };
    visit(modules[0]);
    return rows;
  };
  const opCount = (module) => (module.ops ? button('button.link', formatNumber(module.ops), () => showOps(module)) : '');
  const grid = new Grid([
    { ...textColumn('module', 'path', flexible(220, 1)), render: name, always: true },
    { ...numberColumn('ops', 'ops'), render: opCount },
    timeColumn('forward', 'forward'),
    timeColumn('backward', 'backward'),
    withBar(numberColumn('time', 'seconds', formatSeconds, 120)),
    bytesColumn('parameters', 'parameters'),
    bytesColumn('saved', 'saved'),
    withBar(numberColumn('at peak', 'atPeak', formatBytes, 120)),
    bytesColumn('held', 'held'),
  ], modules, arrange);
  return grid;
}

function choiceGrid(choices) {
  const rate = (msps) => (Number.isFinite(msps) ? `${formatBytes(msps)}/s` : 'free');
  return new Grid([
    textColumn('module', 'module', flexible(200, 3)),
    textColumn('op', 'op', flexible(150, 2)),
    { ...textColumn('method', 'method', '120px'), render: (choice) => keyed(choice.method) },
    numberColumn('values', 'values', formatNumber),
    withBar(numberColumn('size', 'bytes', formatBytes, 120)),
    withBar(numberColumn('cost', 'cost', formatSeconds, 120)),
    numberColumn('MSPS', 'msps', rate, 110),
  ], choices.map((choice) => ({ ...choice, msps: choice.bytes / choice.cost })));
}

function showTables(report) {
  const search = byId('search');
  let current = null;
  const select = (tab) => {
    current = tab;
    for (const other of tabs) other.button.setAttribute('aria-selected', other === tab);
    tab.grid ??= tab.make();
    tab.grid.onRefresh = () => { byId('row-count').textContent = formatCount(tab.grid.length, 'row'); };
    byId('table').replaceChildren(tab.grid.node);
    tab.grid.search(search.value);
  };
  const showOps = (module) => {
    search.value = module.depth === 0 ? '' : `${module.path}.`;
    select(tabs.find((tab) => tab.title === 'Ops'));
  };
  const tabs = [
    report.modules.length > 1 && { title: 'Modules', make: () => moduleGrid(report.modules, showOps) },
    { title: 'Ops', make: () => opGrid(report.ops) },
    report.memory?.choices.length > 0 && { title: 'Plan', make: () => choiceGrid(report.memory.choices) },
  ].filter(Boolean);
  for (const tab of tabs) {
    tab.button = button('button', tab.title, () => select(tab));
    tab.button.setAttribute('role', 'tab');
    byId('tabs').append(tab.button);
  }
  search.addEventListener('input', () => current.grid.search(search.value));
  select(tabs[0]);
}
