// From a frame's lines to the values that are drawn.

// The latest steps are drawn one by one once the view is at most this many times as wide as they are.
const DETAIL_ZOOM = 4;

// The first index whose value is at least `x`.
export function search(values, x) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < x) low = middle + 1;
    else high = middle;
  }
  return low;
}

export function nearest(values, x) {
  const index = search(values, x);
  return index === values.length || (index > 0 && x - values[index - 1] < values[index] - x) ? index - 1 : index;
}

export function interpolate(xs, ys, x) {
  if (xs.length < 2) return ys[0];
  const index = Math.min(Math.max(search(xs, x), 1), xs.length - 1);
  const run = xs[index] - xs[index - 1];
  return ys[index - 1] + (run ? ((x - xs[index - 1]) / run) * (ys[index] - ys[index - 1]) : 0);
}

// A saved page has more points than a chart has pixels, so those in view are merged as decimation.py would.
export function thinned(points, [min, max], limit) {
  if (points.x.length <= limit) return points;
  const width = 2 ** Math.ceil(Math.log2(Math.max((max - min + 1) / limit, 1)));
  const bucket = (index) => Math.floor(points.x[index] / width);
  const merged = { x: [], y: [], low: [], high: [] };
  // One more point on each side carries the line out of the view.
  const end = Math.min(search(points.x, max + width) + 1, points.x.length);
  for (let index = Math.max(search(points.x, min - width) - 1, 0); index < end; ) {
    const first = index;
    let [x, y, low, high] = [0, 0, Infinity, -Infinity];
    for (; index < end && bucket(index) === bucket(first); index++) {
      x += points.x[index];
      y += points.y[index];
      low = Math.min(low, (points.low ?? points.y)[index]);
      high = Math.max(high, (points.high ?? points.y)[index]);
    }
    const values = { x: x / (index - first), y: y / (index - first), low, high };
    for (const name in merged) merged[name].push(values[name]);
  }
  const banded = merged.low.some((low, index) => low < merged.high[index]);
  const arrays = Object.entries(merged).slice(0, banded ? 4 : 2).map(([name, values]) => [name, Float64Array.from(values)]);
  return { ...Object.fromEntries(arrays), nan: points.nan, inf: points.inf };
}

// The overview; or, zoomed in on the end, the overview up to where the single steps begin, then those.
export function pointsFor(points, recent, zoom, lastStep) {
  const start = recent?.x[0];
  if (!zoom || start === undefined || zoom[1] - zoom[0] > DETAIL_ZOOM * (lastStep - start + 1)) return points;
  const kept = search(points.x, start);
  const joined = (name) => [...(points[name] ?? points.y).subarray(0, kept), ...(recent[name] ?? recent.y)];
  const marks = (name) => [...(points[name] ?? []).filter((x) => x < start), ...(recent[name] ?? [])];
  const band = points.low || recent.low ? { low: joined("low"), high: joined("high") } : {};
  return { x: joined("x"), y: joined("y"), ...band, nan: marks("nan"), inf: marks("inf"), singleFrom: start };
}

// An exponential moving average, without its bias towards zero at the start.
export function smooth(values, weight) {
  let [sum, mass] = [0, 0];
  return Array.from(values, (value) => {
    sum = sum * weight + value;
    mass = mass * weight + 1;
    return sum / mass;
  });
}

// The top edge of each part, at the steps of the total.
export function stackUp(x, parts) {
  let level = new Array(x.length).fill(0);
  return parts.map((part) => {
    const own = new Array(x.length).fill(0);
    part?.x.forEach((at, index) => (own[nearest(x, at)] = part.y[index]));
    return (level = level.map((below, index) => below + own[index]));
  });
}

export function valuesWithin(x, values, [min, max]) {
  const [first, end] = [search(x, min), search(x, max + 1e-9)];
  // A line that only crosses the view has no point inside it.
  const reach = end - first < 2 && first < x.length && end > 0 ? 1 : 0;
  return Array.from(values.slice(Math.max(first - reach, 0), end + reach)).filter(Number.isFinite);
}

export function quantile(values, share) {
  return Float64Array.from(values).sort()[Math.floor(share * (values.length - 1))];
}
