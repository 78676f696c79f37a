// The words and small tables around the charts.

const METHODS = ['keep', 'swap', 'recompute'];

const figure = (text, remark) => element('p.figure', text, element('small', remark));
const plural = (kind) => ({ temporary: 'temporaries', optimizer_state: 'optimizer state' })[kind] ?? `${kind}s`;
const largestFirst = (items) => items.filter((item) => item.bytes > 0).sort((a, b) => b.bytes - a.bytes);

function showTitle(model, details) {
  const name = model || 'A training step';
  document.title = `${name} \u00b7 Lowtide`;
  byId('model').textContent = name;
  byId('setting').textContent = details.filter(Boolean).join(' \u00b7 ');
}

function showHeader(report) {
  showTitle(report.model, [
    report.device,
    report.torch && `PyTorch ${report.torch}`,
    formatCount(report.ops.length, 'op'),
    `${formatSeconds(report.seconds)} a step`,
  ]);
}

function showPeak({ memory: { peak }, ops, capacity }) {
  const op = ops[peak.op];
  byId('peak').append(
    figure(formatBytes(peak.bytes), capacity > 0 ? `${peak.bytes > capacity ? 'over' : 'of'} the device's ${formatBytes(capacity)}` : ''),
    element('p', `Reached in ${op.phase}, by `, element('b', op.name), op.path ? ` in ${op.path}.` : '.'),
    element('p', `${formatBytes(peak.evictable)} of it (${formatShare(peak.evictable, peak.bytes)}) is only waiting for backward, so a plan can evict it.`),
  );
}

function showHolders({ memory: { peak, kinds, holders } }) {
  const shares = largestFirst(kinds.map(({ name, index }) => ({ name, bytes: peak.byKind[index] })));
  const bar = element('div.shares', ...shares.map(({ name, bytes }) => {
    const part = element('span');
    part.style.flex = String(bytes / peak.bytes);
    part.style.background = `var(${cssName(name)})`;
    part.title = `${spoken(name)}: ${formatBytes(bytes)}`;
    return part;
  }));
  byId('holds').append(
    figure(formatShare(shares[0].bytes, peak.bytes), `${plural(shares[0].name)}, ${formatBytes(shares[0].bytes)}`),
    bar,
    ...holders.slice(0, 3).map((module) => line(module.label, formatBytes(module.bytes))),
  );
}

function showTarget({ memory: { target, overDevice, peak, swapsAlone } }) {
  const change = formatChange(target.unplannedSeconds, target.seconds);
  const times = `${formatSeconds(target.seconds)} a step instead of ${formatSeconds(target.unplannedSeconds)}`;
  const card = byId('target');
  card.append(element('h2', overDevice ? 'What fitting the device would cost' : 'What half would cost'));
  if (target.peak <= target.budget) {
    card.append(
      figure(change, 'step time'),
      element('p', `Inside ${formatBytes(target.budget)}, the prediction is ${times}, with the same gradients.`),
    );
  } else {
    const lowest = `${formatBytes(target.peak)} (${formatShare(target.peak, peak.bytes)})`;
    card.append(
      figure('Out of reach', ''),
      element('p', 'The lowest peak is ', element('b', lowest), `, at ${times} (${change}).`),
    );
  }
  if (swapsAlone) {
    card.append(element('p.hint', 'For a step this long, the page plans with swaps alone. A full plan may do better.'));
  }
}

function showLargest({ memory: { largest } }) {
  byId('largest').append(new Grid([
    textColumn('tensor', 'type', flexible(150, 2)),
    textColumn('made by', 'origin', flexible(150, 2)),
    textColumn('module', 'module', flexible(140, 3)),
    textColumn('source', 'source', flexible(110, 3)),
    numberColumn('count', 'count', formatNumber, 70),
    withBar(numberColumn('size', 'bytes', formatBytes, 120)),
  ], largest).search('').node);
}

function showCaptions({ memory: { peak, plan, kinds, lifetimes } }) {
  byId('before-caption').append(element('b', 'Unplanned'), ` \u00b7 ${formatBytes(peak.bytes)} \u00b7 ${formatSeconds(plan.unplannedSeconds)}`);
  byId('after-caption').append(
    element('b', plan.peak <= plan.budget ? `Planned for ${formatBytes(plan.budget)}` : 'Planned for the lowest peak'),
    ` \u00b7 ${formatBytes(plan.peak)} \u00b7 ${formatSeconds(plan.seconds)} (${formatChange(plan.unplannedSeconds, plan.seconds)}), predicted`,
  );
  byId('kind-legend').append(...[...kinds].reverse().map((kind) => keyed(kind.name)));
  for (const method of METHODS) {
    const bytes = sum(lifetimes.filter((value) => value.method === method).map((value) => value.bytes));
    if (bytes > 0) byId('method-legend').append(keyed(method, `${method} ${formatBytes(bytes)}`));
  }
}

function showHeld({ memory }) {
  const held = largestFirst(memory.held);
  byId('held-hint').textContent =
    `${formatBytes(sum(held.map((module) => module.bytes)))} of inputs, activations and temporaries, which no plan can evict there.`;
  const columns = [textColumn('module', 'path', flexible(140, 1)), withBar(numberColumn('held', 'bytes', formatBytes, 120))];
  if (held.length > 0) byId('held').append(new Grid(columns, held.slice(0, 5)).search('').node);
}

function showPhases({ phases, steps }) {
  byId('phases-hint').textContent = steps > 0 ? `Wall time over ${formatCount(steps, 'step')} after warm-up.` : 'No whole step was timed.';
  byId('phases').append(new Grid([
    textColumn('phase', 'name', flexible(80, 1)),
    timeColumn('mean', 'mean'),
    withBar(timeColumn('median', 'median')),
    timeColumn('std dev', 'deviation'),
    timeColumn('in ops', 'inOps'),
    numberColumn('ops', 'ops', formatNumber, 70),
  ], phases).search('').node);
}
