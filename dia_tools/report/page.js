"use strict";
// Text from the tables enters the page only as text nodes, never as markup.
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const PAGE_SIZE = 50;
const MAX_FORCED_CURVES = 100;
const MAX_PERIOD_FAP = 1e-3;
const MIN_CYCLES = 1.5; // any single outburst fits one cycle
const NUMBERED_MARKERS = 10;
const MAX_SPARSE_POINTS = 50; // denser curves get smaller markers and no tooltips
const MAX_OPEN_FRAMES = 10;
const COLORS = ["#2f7ed8", "#e07b00", "#1a9e77", "#c94f9c", "#8a6fd1", "#8c8c8c"];

// Tables are stored by column, which is smaller.
function listRows(columns) {
  const entries = Object.entries(columns);
  return (entries[0]?.[1] ?? []).map((_, index) => Object.fromEntries(entries.map(([name, values]) => [name, values[index]])));
}
const frames = listRows(data.frames);
const rows = listRows(data.columns).map((row, index) => ({ label: null, ...row, index, stamps: data.stamps[index] }));
const state = { visible: rows, selectedIndex: 0, page: -1, sort: null, descending: true, unsaved: false };

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const formatFixed = (value, digits) => (value == null ? "" : value.toFixed(digits));
const joinLines = (...parts) => parts.filter((part) => part != null && part !== "").join("\n");
const hasColumn = (table, name) => table.some((row) => row[name] != null && row[name] !== "");
const formatPercent = (value) => (value == null ? "" : `${formatFixed(100 * value, 1)}%`);
function formatNumber(value) {
  if (value == null) return "";
  const size = Math.abs(value);
  if (size >= 1e6 || (size && size < 1e-3)) return value.toExponential(2);
  return size >= 1000 ? value.toFixed(0) : `${+value.toPrecision(3)}`;
}

// ---- Frames

// Each column has its title, the name that it requires, its text and its class.
const FRAME_COLUMNS = [
  ["New frame", "image_id", (f) => f.frame_file ?? f.image_id, "text"],
  ["Reference", "ref_id", (f) => f.ref_id, "text"],
  ["Method", "method", (f) => f.method],
  ["MJD", "mjd", (f) => formatFixed(f.mjd, 4)],
  ["Filter", "filter", (f) => f.filter],
  ["Candidates", "n_candidates", (f) => formatFixed(f.n_candidates, 0)],
  ["FWHM (px)", "seeing_fwhm", (f) => formatFixed(f.seeing_fwhm, 1)],
  ["Reference FWHM", "ref_fwhm", (f) => formatFixed(f.ref_fwhm, 1)],
  ["Registration (px)", "registration_scatter", (f) => formatFixed(f.registration_scatter, 3)],
  ["Flux ratio", "flux_scale", (f) => formatNumber(f.flux_scale)],
  ["Error scale", "error_scale", (f) => formatFixed(f.error_scale, 2)],
  ["χ² on stars", "star_chi2", (f) => `${formatFixed(f.star_chi2, 2)} (${f.stars})`],
  ["Coverage", "covered_fraction", (f) => formatPercent(f.covered_fraction)],
  ["Masked", "masked_fraction", (f) => formatPercent(f.masked_fraction)],
  ["5σ limit", "flux_limit", (f) => (f.mag_limit == null ? formatNumber(f.flux_limit) : `${formatFixed(f.mag_limit, 2)} mag`)],
  ["Failure", "failure_cause", (f) => f.failure_cause, "text"],
].filter(([, name]) => hasColumn(frames, name));

function showFrames() {
  const [section, failedCount] = [getElement("frames"), frames.filter((frame) => frame.failure_cause).length];
  section.hidden = !frames.length;
  section.open = frames.length <= MAX_OPEN_FRAMES;
  section.firstElementChild.append(` (${frames.length}${failedCount ? `, of which ${failedCount} failed` : ""})`);
  const table = section.querySelector("table");
  table.tHead.rows[0].append(...FRAME_COLUMNS.map(([title]) => createElement("th", {}, title)));
  for (const frame of frames) {
    const cells = FRAME_COLUMNS.map(([, , text, className = ""]) => createElement("td", { className }, text(frame)));
    table.tBodies[0].append(createElement("tr", {}, ...cells));
  }
}

// ---- Light curves: flux against time, open markers below 5σ

// With a period, the time axis is the phase.
function plotLightCurve(curve, width, height, period) {
  const [left, right, top, bottom] = [46, width - 8, 14, height - 16];
  const points = curve.time.map((time, i) => ({
    time: period ? (time / period) % 1 : time,
    flux: curve.flux[i],
    error: curve.error[i] ?? 0,
    filter: curve.filter[i] ?? curve.filter[0] ?? "",
  }));
  if (!points.length) return "no measurement";
  const findMin = (values) => values.reduce((a, b) => Math.min(a, b));
  const findMax = (values) => values.reduce((a, b) => Math.max(a, b));
  const [first, last] = period ? [0, 1] : [findMin(curve.time), findMax(curve.time)];
  // A few poor epochs must not set the range; their error bars are clipped.
  const maxError = 3 * points.map((p) => p.error).sort((a, b) => a - b)[points.length >> 1];
  const low = Math.min(0, findMin(points.map((p) => p.flux - Math.min(p.error, maxError))));
  const high = Math.max(0, findMax(points.map((p) => p.flux + Math.min(p.error, maxError))));
  const scaleX = (time) => left + 6 + ((right - left - 12) * (time - first)) / (last - first || 1);
  const scaleY = (flux) => bottom - 4 - ((bottom - top - 8) * (Math.min(Math.max(flux, low), high) - low)) / (high - low || 1);
  const createText = ([x, y], anchor, text) => createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  const span = last - first < 1 ? `+${formatNumber(24 * (last - first))} h` : `+${formatNumber(last - first)} d`;
  const isTimed = curve.start != null;
  const [startLabel, endLabel] = period ? ["phase 0", "1"] : isTimed ? [`MJD ${(curve.start + first).toFixed(2)}`, span] : [`row ${first}`, `${last}`];
  const svg = createSvgElement(
    "svg",
    { width, height, role: "img", "aria-label": "Light curve" },
    createSvgElement("path", { class: "axis", d: `M${left},${top}V${bottom}M${left},${scaleY(0)}H${right}` }),
    createText([left - 3, scaleY(high) + 3], "end", formatNumber(high)),
    createText([left - 3, scaleY(low) + 3], "end", formatNumber(low)),
    createText([left, height - 3], "start", startLabel),
    createText([right, height - 3], "end", endLabel),
  );
  const filters = [...new Set(points.map((point) => point.filter))].sort();
  const getColor = (filter) => COLORS[filters.indexOf(filter) % COLORS.length];
  const kind = curve.target != null ? "forced flux" : curve.scaled ? "flux" : "flux, uncalibrated";
  const thinning = points.length < curve.count ? `, ${points.length} of ${curve.count}` : "";
  const legend = filters.map((name) => createSvgElement("tspan", { fill: getColor(name), dx: 6 }, name.split(" ")[0]));
  svg.append(createSvgElement("text", { x: left, y: 9 }, ...(period ? [`P = ${+period.toPrecision(6)} d`] : [kind + thinning, ...legend])));
  // The node count decides the rendering time, so a filter's error bars are one path.
  for (const name of filters) {
    const bars = points.filter((p) => p.filter === name).map((p) => `M${scaleX(p.time)},${scaleY(p.flux - p.error)}V${scaleY(p.flux + p.error)}`);
    svg.append(createSvgElement("path", { stroke: getColor(name), d: bars.join("") }));
  }
  const isDense = points.length > MAX_SPARSE_POINTS;
  for (const { time, flux, error, filter } of points) {
    const stroke = getColor(filter);
    const fill = Math.abs(flux) >= 5 * error ? stroke : "none";
    const marker = createSvgElement("circle", { cx: scaleX(time), cy: scaleY(flux), r: isDense ? 1.5 : 2.5, stroke, fill });
    const text = `${(period ? time : time + curve.start).toFixed(4)}: ${formatNumber(flux)} ± ${formatNumber(error)} ${filter}`;
    if (!isDense) marker.append(createSvgElement("title", {}, text));
    svg.append(marker);
  }
  return svg;
}

function showForcedPhotometry() {
  const listedCurves = new Set(rows.map((row) => row.curve));
  const forced = data.curves.filter((curve, index) => curve.target != null && !listedCurves.has(index));
  getElement("curves").hidden = !forced.length;
  const figures = forced
    .slice(0, MAX_FORCED_CURVES)
    .map((curve) => createElement("figure", {}, createElement("figcaption", {}, `Target ${curve.target}`), plotLightCurve(curve, 440, 200)));
  const omittedCount = forced.length - figures.length;
  getElement("curves").lastElementChild.append(...figures, omittedCount ? `and ${omittedCount} more, not drawn` : "");
}

// ---- Sky map: east is to the left, and the best objects are numbered

function showSkyMap() {
  getElement("sky").hidden = !data.skyMap;
  if (!data.skyMap) return;
  const { image, ra: [west, east], dec: [south, north], objectRa } = data.skyMap;
  const aspect = ((east - west) * Math.cos(((south + north) * Math.PI) / 360)) / (north - south);
  const [left, top, height] = [50, 10, 300];
  const width = height * Math.min(Math.max(aspect, 0.8), 3);
  const scaleX = (ra) => left + (width * (east - ra)) / (east - west);
  const scaleY = (dec) => top + (height * (north - dec)) / (north - south);
  const createText = (x, y, anchor, text) => createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  const svg = createSvgElement(
    "svg",
    { width: left + width + 30, height: top + height + 20, role: "img", "aria-label": "Sky map" },
    createSvgElement("image", { href: image, x: left, y: top, width, height, preserveAspectRatio: "none" }),
    createSvgElement("rect", { class: "axis", x: left, y: top, width, height }),
  );
  for (const fraction of [0, 0.5, 1]) {
    const [ra, dec] = [west + fraction * (east - west), south + fraction * (north - south)];
    svg.append(
      createText(scaleX(ra), top + height + 15, "middle", `α ${((ra + 360) % 360).toFixed(1)}°`),
      createText(left - 4, scaleY(dec) + 3, "end", `δ ${dec.toFixed(1)}°`),
    );
  }
  for (const row of rows.toReversed()) {
    const [cx, cy, rank] = [scaleX(objectRa[row.index]), scaleY(row.dec), `${row.index + 1}`];
    const marker = createSvgElement("circle", { cx, cy, r: 3.5, class: row.veto_reason ? "vetoed" : "" }, createSvgElement("title", {}, rank));
    marker.onclick = () => selectRow(state.visible.indexOf(row));
    svg.append(marker, row.index < NUMBERED_MARKERS ? createText(cx + 5, cy - 4, "start", rank) : "");
  }
  getElement("sky").append(svg);
}

// ---- Objects

function createLabelButtons(row) {
  const createButton = (className, label) => {
    const onclick = () => setLabel(row, row.label === label ? null : label);
    return createElement("button", { className, onclick, ariaPressed: `${row.label === label}` }, className);
  };
  return createElement("div", {}, createButton("real", 1), createButton("bogus", 0));
}

const createStampColumn = (title, index) => ({
  title,
  hidden: !rows.some((r) => r.stamps?.[index]),
  className: "stamp",
  cell: (r) => (r.stamps?.[index] ? createElement("span", {}, createElement("img", { src: r.stamps[index], alt: title })) : ""),
});
const isPeriodic = (r) => {
  const times = data.curves[r.curve]?.time ?? [];
  return r.best_period != null && r.period_fap < MAX_PERIOD_FAP && Math.max(...times) - Math.min(...times) > MIN_CYCLES * r.best_period;
};
const describeMotion = (r) =>
  joinLines("moving", r.track_speed && `${formatNumber(r.track_speed)} ${r.ra == null ? "px" : "″"}/h`, r.track_angle && `to ${formatFixed(r.track_angle, 0)}°`);
const COLUMNS = [
  { title: "Label", className: "mark", cell: createLabelButtons, sort: (r) => r.label },
  { title: "Rank", cell: (r) => `${r.index + 1}`, sort: (r) => r.index, ascending: true },
  ...["New", "Reference", "Difference", "Significance"].map(createStampColumn),
  { title: "Score", requires: "object_rank", sort: (r) => r.rank_score, cell: (r) => joinLines(formatNumber(r.rank_score), r.veto_reason && `veto: ${r.veto_reason}`, r.veto_name) },
  { title: "Credible level", requires: "object_rank", sort: (r) => r.credible_level, ascending: true, cell: (r) => formatPercent(r.credible_level) },
  { title: "Host", requires: "object_rank", className: "text", sort: (r) => r.host_offset, ascending: true,
    cell: (r) => joinLines(r.host_name, r.host_offset && `at ${formatNumber(r.host_offset)}″`, r.abs_mag && `M = ${formatFixed(r.abs_mag, 1)}`,
      r.distance_sigma && `distance ${formatFixed(r.distance_sigma, 1)}σ`) },
  { title: "p real", requires: "p_real", sort: (r) => r.p_real,
    cell: (r) => joinLines(formatFixed(r.p_real, 3), r.is_real === 0 ? "rejected" : "") },
  { title: "S/N", requires: "snr", sort: (r) => r.snr && Math.abs(r.snr),
    cell: (r) => joinLines(formatFixed(r.snr, 1), r.coadd_snr && `co-add ${formatFixed(r.coadd_snr, 1)}`, r.flags ? `flags ${r.flags}` : "") },
  { title: "Flux", requires: "flux", sort: (r) => r.flux && Math.abs(r.flux),
    cell: (r) => joinLines(formatNumber(r.flux), r.mag == null ? "" : `${formatFixed(r.mag, 2)} mag`) },
  { title: "Position", sort: (r) => r.x, ascending: true,
    cell: (r) => joinLines(`x ${formatFixed(r.x, 1)}\ny ${formatFixed(r.y, 1)}`, r.ra == null ? "" : `α ${formatFixed(r.ra, 5)}\nδ ${formatFixed(r.dec, 5)}`) },
  { title: "Frame", requires: "image_id", className: "text", sort: (r) => r.image_id, ascending: true,
    cell: (r) => joinLines(r.image_id, `${r.method ?? ""} #${r.id ?? ""}`, `${formatFixed(r.mjd, 4)} ${r.filter ?? ""}`) },
  { title: "Object", requires: "object_id", sort: (r) => r.object_id, ascending: true,
    cell: (r) => joinLines(r.object_id, r.object_name, r.object_origin === "detection" ? "" : r.object_origin, r.is_mover ? describeMotion(r) : "") },
  { title: "Epochs", requires: "n_epochs", sort: (r) => r.n_epochs, cell: (r) => formatFixed(r.n_epochs, 0) },
  { title: "χ²", requires: "chi2", sort: (r) => r.chi2, cell: (r) => formatNumber(r.chi2) },
  { title: "mag/d", requires: "mag_rate", sort: (r) => r.mag_rate,
    cell: (r) => (r.mag_rate == null ? "" : `${formatNumber(r.mag_rate)}\n±${formatNumber(r.mag_rate_err)}`) },
  { title: "Match", requires: "match_name", className: "text", sort: (r) => r.match_separation, ascending: true,
    cell: (r) => joinLines(r.match_name, r.match_separation == null ? "" : `at ${formatNumber(r.match_separation)}`) },
  { title: "Light curve", hidden: !rows.some((r) => r.curve >= 0),
    cell: (r) => (r.curve < 0 ? "" : plotLightCurve(data.curves[r.curve], 230, 104)) },
  { title: "Folded", hidden: !rows.some((r) => isPeriodic(r)), sort: (r) => (isPeriodic(r) ? r.best_period : null),
    cell: (r) => (isPeriodic(r) ? plotLightCurve(data.curves[r.curve], 160, 104, r.best_period) : "") },
].filter((column) => !column.hidden && (!column.requires || hasColumn(rows, column.requires)));

const FILTERS = {
  all: () => true,
  accepted: (r) => r.is_real !== 0,
  rejected: (r) => r.is_real === 0,
  unvetoed: (r) => !r.veto_reason,
  brighter: (r) => r.sign > 0,
  fainter: (r) => r.sign < 0,
  repeated: (r) => r.n_epochs > 1,
  periodic: isPeriodic,
  coadd: (r) => r.object_origin === "coadd",
  moving: (r) => r.is_mover === 1,
  unlabeled: (r) => r.label == null,
  real: (r) => r.label === 1,
  bogus: (r) => r.label === 0,
};
const body = getElement("list").tBodies[0];

function showHeadings() {
  for (const column of COLUMNS) {
    const onclick = () => {
      state.descending = state.sort === column ? !state.descending : !column.ascending;
      state.sort = column;
      for (const other of COLUMNS) other.heading.ariaSort = null;
      column.heading.ariaSort = state.descending ? "descending" : "ascending";
      updateList();
    };
    column.heading = createElement("th", {}, column.sort ? createElement("button", { onclick }, column.title) : column.title);
    getElement("list").tHead.rows[0].append(column.heading);
  }
}

function updateList() {
  const predicate = FILTERS[getElement("show").value];
  const minSnr = +getElement("min-snr").value;
  const query = getElement("search").value.toLowerCase();
  const getSearchText = (r) => joinLines(r.object_id, r.object_name, r.object_origin, r.image_id, r.method, r.filter, r.match_name, r.host_name).toLowerCase();
  state.visible = rows.filter((r) => predicate(r) && Math.abs(r.snr ?? 0) >= minSnr && getSearchText(r).includes(query));
  if (state.sort) {
    const [key, direction] = [state.sort.sort, state.descending ? -1 : 1];
    const isMissing = (row) => key(row) == null;
    state.visible.sort((a, b) => isMissing(a) - isMissing(b) || direction * ((key(a) > key(b)) - (key(a) < key(b))));
  }
  state.page = -1;
  selectRow(0, window.scrollY > getElement("candidates").offsetTop);
}

// Only the current page is in the DOM, so rendering time is independent of the row count.
function selectRow(index, scroll = true) {
  const count = state.visible.length;
  state.selectedIndex = Math.max(0, Math.min(index, count - 1));
  const page = Math.floor(state.selectedIndex / PAGE_SIZE);
  if (page !== state.page) {
    state.page = page;
    const [start, stop] = [page * PAGE_SIZE, Math.min((page + 1) * PAGE_SIZE, count)];
    const createRow = (row, offset) => {
      const cells = COLUMNS.map(({ cell, className = "" }) => createElement("td", { className }, cell(row)));
      return (row.element = createElement("tr", { onclick: () => selectRow(start + offset, false) }, ...cells));
    };
    body.replaceChildren(...state.visible.slice(start, stop).map(createRow));
    getElement("range").textContent = count ? `${start + 1}–${stop} of ${count}` : "none";
    getElement("previous").disabled = start === 0;
    getElement("next").disabled = stop === count;
  }
  body.querySelector(".current")?.classList.remove("current");
  const element = state.visible[state.selectedIndex]?.element;
  element?.classList.add("current");
  if (scroll) element?.scrollIntoView({ block: "nearest" });
}

// ---- Labels, persisted in browser storage if it is available

const STORAGE_KEY = `dia-report ${data.key}`;

function setLabel(row, label) {
  if (!row) return;
  row.label = label;
  row.element.cells[0].replaceChildren(createLabelButtons(row));
  try {
    const labels = rows.map((r) => r.label);
    localStorage.setItem(STORAGE_KEY, JSON.stringify(labels));
    history.replaceState({ [STORAGE_KEY]: labels }, "");
  } catch {
    state.unsaved = true;
  }
  updateLabelCounts();
}

function restoreLabels() {
  try {
    // After a reload of a file: URL, Chromium may return empty localStorage; history.state persists.
    const labels = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? history.state?.[STORAGE_KEY];
    labels?.forEach((label, index) => (rows[index].label = label));
  } catch {
    // Storage is disabled; labels last until the page is closed.
  }
}

function updateLabelCounts() {
  const [real, bogus] = [FILTERS.real, FILTERS.bogus].map((test) => rows.filter(test).length);
  getElement("label-counts").textContent = `${real} real, ${bogus} bogus`;
  getElement("save").disabled = real + bogus === 0;
}

function saveLabels() {
  const labeled = rows.filter((row) => row.label != null);
  if (!labeled.length) return;
  // The rows of the table are large, so they are parsed only here.
  const { header, lines } = JSON.parse(getElement("csv").textContent);
  const text = [`${header},label\n`, ...labeled.flatMap((row) => lines[row.index].map((line) => `${line},${row.label}\n`))];
  const href = URL.createObjectURL(new Blob(text, { type: "text/csv" }));
  createElement("a", { href, download: "marks.csv" }).click();
  state.unsaved = false;
}

function labelAndAdvance(label) {
  setLabel(state.visible[state.selectedIndex], label);
  selectRow(state.selectedIndex + 1);
}

const KEY_BINDINGS = {
  j: () => selectRow(state.selectedIndex + 1),
  k: () => selectRow(state.selectedIndex - 1),
  arrowdown: () => selectRow(state.selectedIndex + 1),
  arrowup: () => selectRow(state.selectedIndex - 1),
  r: () => labelAndAdvance(1),
  b: () => labelAndAdvance(0),
  u: () => setLabel(state.visible[state.selectedIndex], null),
  s: saveLabels,
};

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, select");
  if (isTyping && ["Enter", "Escape"].includes(event.key)) event.target.blur();
  const action = KEY_BINDINGS[event.key.toLowerCase()];
  if (!action || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
window.addEventListener("beforeunload", (event) => state.unsaved && event.preventDefault());
getElement("controls").oninput = updateList;
getElement("controls").onsubmit = (event) => event.preventDefault();
getElement("show").onchange = (event) => {
  updateList();
  event.target.blur();
};
getElement("previous").onclick = () => selectRow((state.page - 1) * PAGE_SIZE);
getElement("next").onclick = () => selectRow((state.page + 1) * PAGE_SIZE);
getElement("save").onclick = saveLabels;
new ResizeObserver(() => document.body.style.setProperty("--controls", `${getElement("controls").offsetHeight}px`))
  .observe(getElement("controls"));

document.title = getElement("title").textContent = data.title;
const noun = "object_id" in data.columns || "object_rank" in data.columns ? "object" : "candidate";
getElement("summary").textContent =
  rows.length < data.total
    ? `The best ${rows.length} of ${data.total} ${noun}s; dia-report --limit shows more.`
    : `${rows.length} ${noun}${rows.length === 1 ? "" : "s"}, best first.`;
getElement("candidates").hidden = !rows.length;
restoreLabels();
showFrames();
showSkyMap();
showHeadings();
showForcedPhotometry();
updateList();
updateLabelCounts();
