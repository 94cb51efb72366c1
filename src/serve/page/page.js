// Reads the form or the address, asks the service, and shows its answers. Text only ever goes in as text.
import { drawRoofline, drawSweep, drawTiles, drawWaves, number } from "./charts.js";

const byId = (id) => document.getElementById(id);
const form = byId("query");
const fields = [...form.elements].filter((element) => element.name);
let shown = null; // the request on the page, with its answers
let latest = 0;

async function post(route, body) {
  const token = byId("token").value.trim();
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(route, { method: "POST", headers, body: JSON.stringify(body) });
  const answer = await response.json();
  if (response.ok) return answer;
  if (response.status === 401) {
    byId("token-field").hidden = false;
    byId("token").focus();
    throw new Error("This service needs its token.");
  }
  throw Object.assign(new Error(answer.detail[0].msg ?? answer.detail), { field: answer.detail[0].loc?.at(-1) });
}

// What is not understood here goes on as text, and the service names the fault.
function requestOf(query) {
  const request = {};
  for (const { name } of fields) {
    const text = query.get(name)?.trim();
    if (!text) continue;
    const isSize = /^([MNK]|batch)$/.test(name) && /^(\d+|\d{1,3}([, ]\d{3})+)$/.test(text);
    if (isSize) request[name] = Number(text.replace(/\D/g, ""));
    else if (name === "backends") request[name] = text.split(",");
    else request[name] = { true: true, false: false }[text] ?? text;
  }
  return request;
}

function fillTable(id, rows) {
  const body = byId(id).tBodies[0];
  body.replaceChildren();
  for (const cells of rows) {
    const row = body.insertRow();
    for (const text of cells) row.insertCell().textContent = text;
  }
}

function runsOf(results) {
  const runs = [];
  for (const answer of results.filter((result) => !result.error)) {
    if (runs.at(-1)?.[0].best.name !== answer.best.name) runs.push([]);
    runs.at(-1).push(answer);
  }
  return runs;
}

function draw() {
  if (!shown) return;
  drawTiles(byId("tiles"), shown.explanation);
  drawWaves(byId("waves"), shown.explanation);
  drawRoofline(byId("roofline"), shown.explanation);
  drawSweep(byId("sweep"), shown.runs, shown.explanation.problem);
}

function show({ best, alternatives, warnings, predicted_cublas_us: cublas }, { explanation, runs }) {
  const gain = (us) => (cublas ? `${(cublas / us).toFixed(2)}×` : "");
  byId("headline").textContent = `A ${best.config.backend} kernel at ${number(best.predicted_us)} µs` +
    (cublas ? `, ${gain(best.predicted_us)} the predicted speed of cuBLAS` : "");
  const rows = [best, ...alternatives].map((p) => [p.name, p.source, p.predicted_us.toFixed(2), gain(p.predicted_us)]);
  fillTable("picks", cublas ? [...rows, ["cuBLAS", "model", cublas.toFixed(2), gain(cublas)]] : rows);
  const item = (textContent) => Object.assign(document.createElement("li"), { textContent });
  byId("warnings").replaceChildren(...warnings.map(item));
  byId("reasons").textContent = explanation.reasons.join(" ");
  fillTable("changes", runs.map((run) => [run[0].best.name, run.map((answer) => answer.problem.m).join(", ")]));
  byId("copied").textContent = "";
  byId("copy-text").hidden = true;
}

async function ask(query) {
  const [request, turn] = [requestOf(query), ++latest];
  const ms = new Set([...Array(28).keys()].map((i) => Math.round(2 ** ((i + 1) >> 1) * (i % 2 ? 1 : 1.5))));
  let fault = null;
  try {
    const selection = await post("select", { ...request, top_k: 5 });
    const problems = [...ms.add(1).add(request.M)].sort((a, b) => a - b).map((M) => ({ ...request, M }));
    const [explanation, batch] = await Promise.all([post("explain", request), post("select/batch", { problems })]);
    if (turn !== latest) return;
    shown = { request, explanation, runs: runsOf(batch.results) };
    show(selection, shown);
  } catch (error) {
    if (turn !== latest) return;
    [shown, fault] = [null, error];
  }
  byId("error").textContent = fault?.message ?? "";
  for (const field of fields) field.ariaInvalid = field.name === fault?.field ? "true" : null;
  byId("answer").hidden = !shown;
  draw();
}

function askAddress() {
  const query = new URLSearchParams(location.search);
  form.querySelectorAll("[name]").forEach((field) => {
    if (field.type === "checkbox") field.checked = query.get(field.name) === "true";
    else field.value = query.get(field.name) ?? field.defaultValue ?? field.options[0].value;
    if (field.required) query.set(field.name, field.value);
  });
  ask(query);
}

async function copy(what, getText) {
  try {
    const text = await getText();
    Object.assign(byId("copy-text"), { value: text, hidden: false });
    // A page that is served over plain HTTP to another machine has no clipboard.
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    if (!copied) byId("copy-text").select();
    byId("copied").textContent = copied ? `Copied ${what}.` : `Selected ${what}: copy it with the keyboard.`;
  } catch (error) {
    byId("copied").textContent = error.message;
  }
}

function curlCommand() {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const token = byId("token").value ? ' -H "Authorization: Bearer $GEMMPICK_TOKEN"' : "";
  return `curl -s ${quoted(new URL("select", location).href)}${token} -d ${quoted(JSON.stringify(shown.request))}`;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const isDefault = (name, value) => !value || form.elements[name].options?.[0].value === value;
  const query = new URLSearchParams([...new FormData(form)].filter(([name, value]) => !isDefault(name, value)));
  if (`?${query}` !== location.search) history.pushState(null, "", `?${query}`);
  ask(query);
});
byId("copy-source").addEventListener("click", () =>
  copy("the source", async () => (await post("source", shown.request)).source));
byId("copy-curl").addEventListener("click", () => copy("the command", curlCommand));
addEventListener("popstate", askAddress);
addEventListener("resize", draw);
askAddress();
