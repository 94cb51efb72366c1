// The page's four pictures. Each fills a container with an SVG and a caption that says the same in words.
const HEIGHT = 220;

export const number = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 4 });
const whole = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 0 });
const percent = (share) => `${Math.round(100 * share)}%`;

function add(parent, tag, attributes, text) {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  return node;
}

function picture(container, caption, height = HEIGHT) {
  container.replaceChildren();
  const width = container.clientWidth;
  const svg = add(container, "svg", { width, height, role: "img", "aria-label": caption });
  container.append(Object.assign(document.createElement("p"), { className: "note", textContent: caption }));
  return { svg, width, height };
}

// Logarithmic axes over the given values. Returns the function from data to pixels.
function axes({ svg, width, height }, xs, ys, xLabel, yLabel) {
  const scale = (values, from, to) => {
    const low = Math.log10(Math.min(...values)) - 0.1;
    const high = Math.log10(Math.max(...values)) + 0.1;
    const ticks = [];
    for (let power = Math.floor(low); power <= high; power++)
      for (const step of high - low < 2.2 ? [1, 2, 5] : [1]) ticks.push(step * 10 ** power);
    const inside = ticks.filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
    return { at: (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low), ticks: inside };
  };
  const [left, bottom] = [44, height - 36];
  const [x, y] = [scale(xs, left, width - 12), scale(ys, bottom, 20)];
  const short = (tick) => tick.toLocaleString("en-US", { notation: "compact" });
  for (const tick of x.ticks) {
    add(svg, "line", { x1: x.at(tick), x2: x.at(tick), y1: 20, y2: bottom, class: "grid" });
    add(svg, "text", { x: x.at(tick), y: bottom + 15, "text-anchor": "middle" }, short(tick));
  }
  for (const tick of y.ticks) {
    add(svg, "line", { x1: left, x2: width - 12, y1: y.at(tick), y2: y.at(tick), class: "grid" });
    add(svg, "text", { x: left - 5, y: y.at(tick) + 4, "text-anchor": "end" }, short(tick));
  }
  add(svg, "text", { x: (left + width) / 2, y: height - 4, "text-anchor": "middle" }, xLabel);
  add(svg, "text", { x: 0, y: 12 }, yLabel);
  return (a, b) => [x.at(a), y.at(b)];
}

function line(svg, points, style) {
  add(svg, "polyline", { points: points.join(" "), class: style });
}

function dot(svg, [cx, cy], r, style, title) {
  add(add(svg, "circle", { cx, cy, r, class: style }), "title", {}, title);
}

export function drawTiles(container, { problem, pick }) {
  const [[down, across], [tileM, tileN]] = [pick.tiles, pick.tile];
  const split = pick.k_parts > 1 ? `, each with K in ${number(pick.k_parts)} parts` : "";
  const caption = `${whole(down)} × ${whole(across)} tiles of ${tileM} × ${tileN}${split}. ` +
    `${percent(pick.padding)} of the work is padding (grey).`;
  const { svg, width, height } = picture(container, caption);
  // To scale, unless that would leave one side too thin to see.
  const fit = Math.min(width / (across * tileN), height / (down * tileM));
  const [w, h] = [Math.max(fit * across * tileN, 48), Math.max(fit * down * tileM, 48)];
  add(svg, "rect", { width: w, height: h, class: "idle" });
  const real = { width: (w * problem.n) / (across * tileN), height: (h * problem.m) / (down * tileM) };
  add(svg, "rect", { ...real, class: "ours" });
  const edges = (count, length) =>
    length / count < 2 ? [] : Array.from({ length: count - 1 }, (_, i) => ((i + 1) * length) / count);
  for (const x of edges(across, w)) add(svg, "line", { x1: x, x2: x, y2: h, class: "gap" });
  for (const y of edges(down, h)) add(svg, "line", { y1: y, y2: y, x2: w, class: "gap" });
}

export function drawWaves(container, { pick }) {
  const sms = pick.usable_sms;
  // Every wave but the last is full, so a long run is shown by its two ends.
  const shown = pick.waves <= 8 ? Array.from({ length: pick.waves }, (_, i) => i + 1) : [1, 2, 3, 0, pick.waves];
  const caption = `${whole(pick.blocks)} blocks on ${sms} usable SMs take ${whole(pick.waves)} ` +
    `wave${pick.waves > 1 ? "s" : ""}, ${percent(pick.wave_fill)} full. Each square is an SM; grey ones are idle.`;
  const { svg, width, height } = picture(container, caption);
  const band = height / shown.length;
  const size = (columns) => Math.min(width / columns, (band - 16) / Math.ceil(sms / columns));
  const columns = [12, 22, 33, 44, 66].reduce((best, next) => (size(next) > size(best) ? next : best));
  const side = size(columns);
  shown.forEach((wave, row) => {
    add(svg, "text", { y: row * band + 11 }, wave ? `Wave ${whole(wave)}` : `${whole(pick.waves - 4)} more, all full`);
    for (let sm = 0; wave && sm < sms; sm++) {
      const style = (wave - 1) * sms + sm < pick.blocks ? "ours" : "idle";
      const place = { x: (sm % columns) * side, y: row * band + 15 + Math.floor(sm / columns) * side };
      add(svg, "rect", { ...place, width: side - 1, height: side - 1, class: style });
    }
  });
}

export function drawRoofline(container, { roofline, pick, predicted_cublas_us }) {
  const intensity = roofline.flops / roofline.least_bytes;
  const roof = (x) => Math.min(roofline.peak_flops_per_us, x * roofline.dram_bytes_per_us) / 1e6;
  const rate = (us) => roofline.flops / us / 1e6;
  const [ours, theirs] = [rate(pick.predicted_us), rate(predicted_cublas_us ?? pick.predicted_us)];
  const caption = `The pick (blue) reaches ${number(ours)} TFLOP/s, ${percent(ours / roof(intensity))} of the roof.` +
    (predicted_cublas_us ? ` cuBLAS (orange) reaches ${number(theirs)}.` : "");
  const frame = picture(container, caption);
  const xs = [Math.min(1, intensity), roofline.peak_flops_per_us / roofline.dram_bytes_per_us, Math.max(4000, intensity)];
  const at = axes(frame, xs, [...xs.map(roof), ours, theirs], "FLOP per byte", "TFLOP/s");
  line(frame.svg, xs.map((x) => at(x, roof(x))), "roof");
  if (predicted_cublas_us) dot(frame.svg, at(intensity, theirs), 6, "theirs", "cuBLAS");
  dot(frame.svg, at(intensity, ours), 4.5, "ours", pick.name);
}

// `runs` are lists of answers that share a pick, in the order of M.
export function drawSweep(container, runs, asked) {
  const answers = runs.flat();
  const caption = `The pick (blue) and cuBLAS (dashed) at N = ${whole(asked.n)} and K = ${whole(asked.k)}. ` +
    `The pick changes ${runs.length - 1} times, where the dots change shade. The large dot is M = ${whole(asked.m)}.`;
  const frame = picture(container, caption, 280);
  const series = (time) => answers.filter(time).map((answer) => [answer.problem.m, time(answer)]);
  const [ours, theirs] = [series((a) => a.best.predicted_us), series((a) => a.predicted_cublas_us)];
  const at = axes(frame, ours.map(([m]) => m), [...ours, ...theirs].map(([, us]) => us), "M", "µs");
  line(frame.svg, theirs.map((point) => at(...point)), "their-line");
  line(frame.svg, ours.map((point) => at(...point)), "our-line");
  runs.forEach((run, index) => {
    for (const { problem, best } of run) {
      const title = `M = ${problem.m}: ${best.name}, ${number(best.predicted_us)} µs`;
      dot(frame.svg, at(problem.m, best.predicted_us), problem.m === asked.m ? 7 : 4, index % 2 ? "second" : "ours", title);
    }
  });
}
