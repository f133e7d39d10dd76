const MARGIN = { left: 36, right: 14, top: 10, bottom: 22 };

/** Draws two series of [step, loss] into `svg`, on axes that reach `steps`. */
export function drawLosses(svg, { steps, training, heldOut }) {
  const { width, height } = svg.getBoundingClientRect();
  const series = [training, heldOut].map((points) => points.filter(([, loss]) => Number.isFinite(loss)));
  const highest = series.flat().reduce((high, [, loss]) => Math.max(high, loss), 0) || 1;
  const x = (step) => MARGIN.left + (step / steps) * (width - MARGIN.left - MARGIN.right);
  const y = (loss) => MARGIN.top + (1 - loss / highest) * (height - MARGIN.top - MARGIN.bottom);
  svg.innerHTML = [
    ...ticks(highest).map((loss) => `<line x1="${x(0)}" x2="${x(steps)}" y1="${y(loss)}" y2="${y(loss)}" />`),
    ...ticks(highest).map((loss) => `<text x="${x(0) - 8}" y="${y(loss) + 4}" text-anchor="end">${loss}</text>`),
    ...ticks(steps).map((step) => `<text x="${x(step)}" y="${height - 4}" text-anchor="middle">${step}</text>`),
    `<polyline class="training" points="${series[0].map(([step, loss]) => [x(step), y(loss)]).join(" ")}" />`,
    ...series[1].map(([step, loss]) => `<circle class="held-out" cx="${x(step)}" cy="${y(loss)}" r="4.5" />`),
  ].join("");
}

/** Round numbers from 0 to `end`. */
function ticks(end) {
  const power = 10 ** Math.floor(Math.log10(end / 7));
  const gap = power * [1, 2, 5, 10].find((factor) => end / (power * factor) <= 7);
  return Array.from({ length: Math.floor(end / gap) + 1 }, (_, index) => Number((index * gap).toPrecision(6)));
}
