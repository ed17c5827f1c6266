// The entry point of report.html.
import { html } from "../common/dom.js";
import { readAnalysis, reportTitle, reportView } from "./report.js";

const analysis = readAnalysis(document);
document.title = `${reportTitle(analysis)} · rankscope`;
document.body.append(html("main", { class: "standalone" }, reportView(analysis)));
