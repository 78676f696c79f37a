// Unpacks the data that report/page.cc wrote, and fills the page.

// From the top of the stack down: what stays all through the step lies at the bottom.
const STACKING = [
  'workspace', 'temporary', 'activation', 'gradient', 'input', 'optimizer state', 'buffer', 'parameter',
];

function unpackCourse({ momentsNs, phases, changes }) {
  const totals = new Float64Array(changes[0].length);
  const bytes = changes.map((steps) => {
    const levels = new Float64Array(steps.length);
    for (let op = 0, level = 0; op < steps.length; ++op) {
      level += steps[op];
      levels[op] = level;
      totals[op] += level;
    }
    return levels;
  });
  return { moments: momentsNs.map((ns) => ns / 1e9), phases: records(phases), bytes, totals };
}

function unpackMemory(memory) {
  const before = unpackCourse(memory.before);
  const after = unpackCourse(memory.after);
  const place = (kind) => STACKING.indexOf(spoken(kind.name));
  return {
    ...memory,
    before,
    after,
    kinds: memory.kinds
      .map((name, index) => ({ name, index }))
      .filter(({ index }) => before.bytes[index].some(Boolean) || after.bytes[index].some(Boolean))
      .sort((a, b) => place(a) - place(b)),
    choices: records(memory.choices),
    lifetimes: records(memory.lifetimes),
    curve: records(memory.curve),
    holders: records(memory.holders),
    largest: records(memory.largest),
    held: records(memory.held),
  };
}

function unpack(data) {
  const { strings } = data;
  const modules = records(data.modules);
  for (const module of modules) {
    module.children = [];
    module.seconds = module.forward + module.backward;
    if (module.depth > 0) modules[module.parent].children.push(module);
  }
  const ops = records(data.ops).map((op, index) => ({
    index,
    name: strings[op.name],
    phase: strings[op.phase],
    path: modules[op.module].path,
    source: strings[op.source],
    args: strings[op.args],
    seconds: op.deviceNs / 1e9,
    host: op.hostNs / 1e9,
    alone: op.aloneNs / 1e9,
    adds: op.adds,
    peak: op.peak,
  }));
  return { ...data, modules, ops, phases: records(data.phases), memory: data.memory && unpackMemory(data.memory) };
}

function keepPlotted(plotEach) {
  plotEach();
  matchMedia('(prefers-color-scheme: dark)').addEventListener('change', plotEach);
  // A frame may get its size only after this has run, and with no resize event.
  new ResizeObserver(() => plots.forEach((chart, id) => chart.setSize(sizeOf(id)))).observe(document.body);
}

function showProfile(report) {
  showHeader(report);
  showPhases(report);
  showTables(report);
  if (!report.memory) {
    for (const node of document.querySelectorAll('.needs-memory')) node.remove();
    byId('times-only').hidden = false;
    return;
  }
  for (const show of [showPeak, showHolders, showTarget, showLargest, showCaptions, showHeld]) show(report);
  keepPlotted(() => plotAll(report));
}

function main() {
  const data = JSON.parse(byId('data').textContent);
  byId(data.advice ? 'profile' : 'advice').remove();
  if (!data.advice) {
    showProfile(unpack(data));
    return;
  }
  byId('advice').hidden = false;
  showAdvice(data);
  keepPlotted(() => plotAdvice(data.advice));
}

main();
