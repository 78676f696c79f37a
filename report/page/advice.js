// The page for advice: what each method gives at each batch size.

const OWN_COLOURS = ['input', 'temporary', 'gradient', 'buffer', 'optimizer-state'];
const METHOD_COLOURS = new Map([['none', 'ink'], ['recompute', 'recompute'], ['swap', 'swap'], ['both', 'keep']]);

const formatRate = (rate) => `${rate < 1000 ? threeDigits(rate) : formatNumber(Math.round(rate))}/s`;

// The axis has the logarithms of batch sizes.
const batchAxis = { incrs: [1, 2, 4, 8, 16], values: (_, powers) => powers.map((power) => formatNumber(2 ** power)) };

function plotMethods(id, advice, { key, axis, top, mark }) {
  const { methods } = advice;
  // A plan's line starts where it parts from that of none.
  const shown = methods.map((method) => method.estimates.filter((estimate) =>
    estimate.fits && (method === methods[0] || method.user_measured || estimate.batch >= methods[0].largest_batch)));
  const batches = [...new Set([advice.best_batch, ...shown.flat().map(({ batch }) => batch)])].sort((a, b) => a - b);
  const byBatch = shown.map((estimates) => new Map(estimates.map((estimate) => [estimate.batch, estimate])));
  const values = byBatch.map((estimates) => batches.map((batch) => estimates.get(batch)?.[key] ?? null));
  const powers = batches.map(Math.log2);
  plot(id, {
    x: { ...batchAxis, range: [powers[0] - 0.15, powers.at(-1) + 0.15] },
    y: { ...axis, range: [0, Math.max(top, highest(values.flat())) * HEADROOM] },
    // Where lines coincide, the first method's is on top.
    columns: [powers, ...values.reverse()],
    lines: methods.map(({ colour }) => ({ colour, point: 4 })).reverse(),
    below: mark,
    describe: (at) => {
      const distance = (batch) => Math.abs(Math.log2(batch) - at);
      const batch = batches.reduce((best, next) => (distance(next) < distance(best) ? next : best));
      const lines = methods.flatMap((method, i) => {
        const estimate = byBatch[i].get(batch);
        return estimate ? [line(keyed(method.colour, method.name), `${formatBytes(estimate.peak_bytes)}, ${formatRate(estimate.throughput)}`)] : [];
      });
      return [element('b', `batch ${formatNumber(batch)}`), ...lines];
    },
  });
}

function plotAdvice(advice) {
  plotMethods('advice-throughput', advice, {
    key: 'throughput',
    axis: { size: 80, values: labelled((rate) => `${formatNumber(Number(tickDigits(rate)))}/s`) },
    top: advice.throughput,
    mark: (pen) => pen.post(Math.log2(advice.best_batch), 'advised'),
  });
  plotMethods('advice-memory', advice, {
    key: 'peak_bytes',
    axis: bytesAxis,
    top: advice.budget_bytes,
    mark: (pen) => pen.level(advice.budget_bytes, `budget ${formatBytes(advice.budget_bytes)}`, 'budget'),
  });
}

function showMethods({ methods, papaya_point: point }) {
  const rows = methods.map((method) => ({
    name: method.name,
    largest: method.largest_batch,
    batch: method.best?.batch,
    throughput: method.best?.throughput,
    split: method.accumulated ? `${method.accumulated.accumulation_steps} \u00d7 ${method.accumulated.batch}` : '',
    accumulated: method.accumulated?.throughput,
    score: method.papaya_score,
  }));
  const formatSpeed = (speed) => `${formatBytes(speed)}/s`;
  byId('advice-methods').append(new Grid([
    textColumn('method', 'name', flexible(120, 1)),
    numberColumn('largest batch', 'largest', formatNumber, 120),
    numberColumn('best batch', 'batch', formatNumber, 120),
    numberColumn('throughput', 'throughput', formatRate, 120),
    textColumn('global batch', 'split', '120px'),
    numberColumn('its throughput', 'accumulated', formatRate, 120),
    numberColumn('Papaya score', 'score', formatSpeed, 120),
  ], rows).search('').node);
  byId('advice-point').textContent = point === null
    ? 'A step has no fixed time, so a larger batch gains nothing.'
    : `By straight lines, a method raises the best throughput if its score is above the Papaya point, ${formatSpeed(point)}.`;
}

function showAdvice({ advice, recommendation: [setting, reason] }) {
  let own = 0;
  for (const method of advice.methods) {
    method.colour = METHOD_COLOURS.get(method.name) ?? OWN_COLOURS[own++ % OWN_COLOURS.length];
  }
  showTitle(advice.model, [
    advice.machine,
    advice.device !== advice.machine && advice.device,
    advice.torch_version && `PyTorch ${advice.torch_version}`,
    `predicted from ${advice.measured_batches.join(', ')}`,
  ]);
  byId('advice-answer').append(
    figure(`${advice.throughput_power > 1 ? 'Size' : 'Batch'} ${formatNumber(advice.best_batch)}`, formatRate(advice.throughput)),
    element('p', `${setting} `, element('b', reason)),
    ...advice.notes.map((note) => element('p.hint', note)),
  );
  byId('advice-legend').append(...advice.methods.map((method) => keyed(method.colour, method.name)));
  showMethods(advice);
}
